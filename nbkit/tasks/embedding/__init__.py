"""Text embedding models: one recipe over three in-process libraries, and servers."""
