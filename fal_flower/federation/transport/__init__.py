"""What passes between the two apps, and how it travels."""
