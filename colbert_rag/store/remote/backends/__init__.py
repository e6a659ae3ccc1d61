"""The databases that can hold a remote index."""
