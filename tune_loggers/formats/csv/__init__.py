"""``progress.csv``, both ways."""
