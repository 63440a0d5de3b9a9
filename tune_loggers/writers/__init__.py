"""Logging call by call: summaries, graphs and tensors."""
