"""The connection to Ray, and encoding on its nodes."""
