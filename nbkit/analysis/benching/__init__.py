"""The parts of `bench`."""
