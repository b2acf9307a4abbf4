"""Times and checks hvdlib's collectives beside those of other libraries."""
