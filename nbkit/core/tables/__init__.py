"""The kinds of table that users bring: pandas, Polars, Arrow, Hugging Face datasets, and plain lists and dicts."""
