"""The read path: queries to hits."""
