"""JSON schemas, as people bring them."""
