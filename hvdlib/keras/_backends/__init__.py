"""What differs between Keras's backends."""
