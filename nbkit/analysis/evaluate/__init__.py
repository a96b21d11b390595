"""`evaluate`, and its parts."""
