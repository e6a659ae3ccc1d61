"""The write path: documents to committed segments."""
