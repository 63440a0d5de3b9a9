"""What every format shares: values, flattening, steps, options and safe file operations."""
