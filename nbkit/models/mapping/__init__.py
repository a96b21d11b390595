"""Running a prompt over a DataFrame."""
