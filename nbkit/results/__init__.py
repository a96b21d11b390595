"""Results as plain data, and how they look."""
