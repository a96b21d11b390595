"""Vision tasks on any engine: options and timing."""
