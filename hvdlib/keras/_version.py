"""Which Keras is in use: Keras 3 on one of its backends, or tf-keras.

Throughout this package, a *library* is one of the modules `keras` and `tf_keras`.
"""

from __future__ import annotations

import os
import sys
from typing import Any

BACKENDS = ("tensorflow", "torch")


def _import_keras() -> Any:
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    try:
        if is_legacy:
            import tf_keras as library
        else:
            import keras as library
    except ModuleNotFoundError as error:
        if error.name not in ("keras", "tf_keras", *BACKENDS):
            raise
        raise ModuleNotFoundError(
            f"hvdlib.keras needs {error.name}: pip install {'tf-keras' if is_legacy else 'keras'} "
            "tensorflow; or, with KERAS_BACKEND=torch, pip install keras torch",
            name=error.name,
        ) from None
    return library


# The one that `tf.keras` stands for. Objects of the other are recognised one by one.
keras = _import_keras()


def _refuse_unsupported() -> None:
    version = tuple(map(int, keras.__version__.split(".")[:2]))
    if keras.__name__ == "keras" and version < (3, 7):
        raise ImportError(
            f"hvdlib.keras needs Keras 3.7 or later, not {keras.__version__}; for Keras 2, install "
            "tf-keras and set TF_USE_LEGACY_KERAS=1"
        )
    if keras.backend.backend() not in BACKENDS:
        raise ImportError(
            f"hvdlib.keras does not support the {keras.backend.backend()} backend of Keras; "
            f"set KERAS_BACKEND to {' or '.join(BACKENDS)}"
        )


_refuse_unsupported()


def is_tf_keras(thing: object) -> bool:
    """Whether it is an instance of a class of tf-keras."""
    return any(cls.__module__.startswith("tf_keras.") for cls in type(thing).__mro__)


def keras_of(thing: object) -> Any:
    return sys.modules["tf_keras"] if is_tf_keras(thing) else sys.modules.get("keras", keras)
