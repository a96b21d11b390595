"""What is the same on every engine for embedding, vision and speech."""
