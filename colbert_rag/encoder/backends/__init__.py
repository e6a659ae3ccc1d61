"""The implementations of the forward pass."""
