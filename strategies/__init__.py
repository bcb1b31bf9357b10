"""What the server does with replies. Import the public names from `fal_flower`."""
