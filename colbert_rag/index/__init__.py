"""`Index`, and the services behind it."""
