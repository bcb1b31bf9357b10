"""One flat, typed schema for files, `key=value` words, Flower and the reference page."""
