"""Data types, limits, validation and threading, which every layer uses."""
