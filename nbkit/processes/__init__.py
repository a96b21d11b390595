"""The thread that owns a model, and child processes."""
