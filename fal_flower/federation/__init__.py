"""The ServerApp and the ClientApp, the same in simulation and deployment."""
