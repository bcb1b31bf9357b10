"""What the ClientApp does: a site's answers."""
