"""What a site does with a model and its tensors. Import the public names from `fal_flower`."""
