"""A result dict in, one format out."""
