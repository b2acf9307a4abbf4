"""Jobs whose workers come and go."""
