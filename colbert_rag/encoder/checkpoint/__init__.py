"""Locating, reading and caching model checkpoints."""
