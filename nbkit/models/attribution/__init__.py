"""Which parts of a prompt an answer depends on."""
