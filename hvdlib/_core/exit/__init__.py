"""Keeps a rank whose main thread has ended from hanging its job."""
