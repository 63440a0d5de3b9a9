"""Values, flattening, steps and options: what everything else builds on."""
