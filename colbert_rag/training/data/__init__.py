"""Training data and its file formats."""
