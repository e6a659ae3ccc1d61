"""Documents, passages and metadata in SQLite."""
