"""The study of the preset `auto`."""
