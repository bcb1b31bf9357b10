"""Reading data as users keep it, and splitting it among clients. NumPy only."""
