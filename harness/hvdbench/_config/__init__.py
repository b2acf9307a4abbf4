"""What to measure, as flags and matrix files describe it."""
