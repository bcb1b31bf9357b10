"""What the ServerApp does: the rounds, and what is recorded of them."""
