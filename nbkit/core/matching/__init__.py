"""When two answers are the same, for the metrics and for voting."""
