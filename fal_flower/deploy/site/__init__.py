"""A site's program, which `site-N/start.sh` runs in its folder."""
