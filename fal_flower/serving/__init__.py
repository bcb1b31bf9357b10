"""A trained model at work: exported, or asked about raw files."""
