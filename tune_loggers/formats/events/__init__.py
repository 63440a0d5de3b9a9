"""The TensorBoard event format, written and read."""
