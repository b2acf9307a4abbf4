"""What the library and the harness share. It needs only the standard library."""
