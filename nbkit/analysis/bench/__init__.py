"""`bench`, and its parts."""
