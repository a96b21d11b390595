"""Reading and changing the activations of a llama.cpp model, through the callback that sees each node of its graph."""
