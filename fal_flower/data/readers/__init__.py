"""A reader for each source of data, and what the readers share."""
