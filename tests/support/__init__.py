"""Stand-ins and drivers that the tests and benchmarks share."""
