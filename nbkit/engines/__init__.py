"""The adapter layer. Engines are imported here and nowhere else, and only when a model needs one."""
