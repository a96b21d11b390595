"""The magics: parse a cell, call a model, display."""
