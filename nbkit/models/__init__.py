"""The model classes, and `load`."""
