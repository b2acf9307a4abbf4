"""Which GPU each rank gets."""
