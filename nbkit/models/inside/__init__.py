"""Looking inside a language model, and changing what it computes. All of it is the same on every engine."""
