"""hvdlib's TensorFlow ops: what they are, and how a call runs one or adds it to a graph."""
