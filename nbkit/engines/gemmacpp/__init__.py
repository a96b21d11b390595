"""The gemma.cpp backend."""
