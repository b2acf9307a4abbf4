"""The hvdrun command."""
