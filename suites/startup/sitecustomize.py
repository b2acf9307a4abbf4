"""Runs first in every Python that the suites start."""

import gc

# Importing a framework and tracing make millions of objects, and little garbage.
gc.set_threshold(50_000)
