"""Runs first in every Python that the suites start. Most of their time goes on starting and ending.

TEST_ORDINARY_PYTHON=1 turns off the shortcuts that a program could notice.
"""

import atexit
import gc
import os
import sys

# Importing a framework and tracing make millions of objects, and little garbage.
gc.set_threshold(50_000)

if __name__ == "sitecustomize" and os.environ.get("TEST_ORDINARY_PYTHON") != "1":
    # Runs after every other exit handler, and spares the search for cycles that follows them.
    atexit.register(gc.freeze)
    # Only the examples need these, but TensorFlow and Keras import them wherever they exist.
    sys.modules.update(scipy=None, sklearn=None)
