"""The Python functions. Import their public names from `fal_flower`."""
