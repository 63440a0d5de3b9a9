"""Paths to tables: find the runs, choose a source, join the configs."""
