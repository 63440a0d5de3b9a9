"""One package for each file format: what writes a file sits beside what reads it."""
