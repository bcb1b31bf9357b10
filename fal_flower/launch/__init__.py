"""Running the apps on this machine or on a Ray cluster."""
