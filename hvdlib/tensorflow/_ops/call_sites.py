"""Finds the line of the program that a message should give."""

from __future__ import annotations

import os
from types import FrameType

import tensorflow as tf

import hvdlib
from hvdlib import _native
from hvdlib.tensorflow import _patches

_PACKAGES = os.path.dirname(os.path.dirname(tf.__file__))
_FRAMEWORKS = [os.path.join(_PACKAGES, name, "") for name in ("tensorflow", "keras", "tf_keras")]
_LIBRARIES = (*_FRAMEWORKS, os.path.join(os.path.dirname(hvdlib.__file__), ""))
# The modules that lie between `with tf.name_scope(...)`, in any of its forms, and the graph.
_SCOPE_MODULES = {
    "contextlib",
    "tensorflow.python.framework.ops",
    "tensorflow.python.ops.variable_scope",
}


def install() -> None:
    for folder in _FRAMEWORKS:
        _native.add_library_folder(folder)


def is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES)


def of_next_node() -> str:
    site = _native.call_site()
    if "__autograph_generated_file" in site:
        # TensorFlow's own stack leads back from that copy to the program's file.
        for frame in reversed(list(_patches.source_stack())):
            if not frame.filename.startswith(_LIBRARIES):
                return f"{frame.filename}:{frame.lineno}"
    return site


def program_names_scope(name: str, caller: FrameType) -> bool:
    """For `Graph.name_scope`: whether the program chose the name, and not TensorFlow or Keras."""
    frame: FrameType | None = caller
    while frame is not None and frame.f_globals.get("__name__") in _SCOPE_MODULES:
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(_LIBRARIES):
        return False
    # Autograph's copy of a function keeps its globals.
    if str(frame.f_globals.get("__file__")).startswith(_LIBRARIES):
        return False
    # A layer of the program's may pass on the name that Keras gave it.
    owner = frame.f_locals.get("self")
    is_layer = hasattr(type(owner), "trainable_weights")
    return not (is_layer and getattr(owner, "name", None) in name.split("/"))
