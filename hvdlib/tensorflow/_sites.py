"""Finds the line of the program that a message should give."""

from __future__ import annotations

import os

import tensorflow as tf

import hvdlib
from hvdlib import _native
from hvdlib.tensorflow import _internals

_PACKAGES = os.path.dirname(os.path.dirname(tf.__file__))
_FRAMEWORKS = [os.path.join(_PACKAGES, name, "") for name in ("tensorflow", "keras", "tf_keras")]
_LIBRARIES = (*_FRAMEWORKS, os.path.join(os.path.dirname(hvdlib.__file__), ""))


def install() -> None:
    for folder in _FRAMEWORKS:
        _native.add_library_folder(folder)


def of_next_node() -> str:
    site = _native.call_site()
    if "__autograph_generated_file" in site:
        # TensorFlow's own stack leads back from that copy to the program's file.
        for frame in reversed(list(_internals.source_stack())):
            if not frame.filename.startswith(_LIBRARIES):
                return f"{frame.filename}:{frame.lineno}"
    return site
