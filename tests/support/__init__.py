"""Helpers of the tests. Its readers share no code with the package."""
