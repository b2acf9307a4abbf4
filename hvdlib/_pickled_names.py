"""Lets stored pickles load, although they name modules that no longer exist.

pickle records a function or class by the module that defined it, even a private one. So whoever
moves one that a program may have stored, or that such an object holds, adds its module here. A
module that keeps its path must itself keep those names.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# By the former module, the one that has its objects now. Both are within hvdlib, which is "".
_MOVED = {
    "_arrays": "_core.arrays",
    "_collectives": "_core.collectives",
    "_compression": "_core.compression",
    "_features": "",
    "_handles": "",
    "_lifecycle": "",
    "_objects": "",
    "_queries": "",
    "_registration": "",
    "_replica_check": "_core.replica_check",
    "_run": "",
    "_shared_arrays": "",
    "_timeline": "",
    "torch._replicas": "torch",
    "tensorflow._gradient_reduction": "_core.reduce_options",
    "tensorflow._objects": "tensorflow",
    "tensorflow._optimizer": "tensorflow._v1",
    "tensorflow._replicas": "tensorflow",
    "keras._broadcast": "keras.callbacks",
    "keras._checkpoint": "keras.callbacks",
    "keras._device": "keras",
    "keras._layer_labels": "keras._layer_ids",
    "keras._learning_rate": "keras.callbacks",
    "keras._metrics": "keras.callbacks",
    "keras._progress": "keras.elastic",
    "keras._replicas": "keras",
    # cloudpickle stores a legacy optimizer of tf-keras with all that is attached to it.
    "keras._distribution": "keras._optimizer.step",
    "keras._hooks": "keras._optimizer.step",
    "keras._monitor": "keras._optimizer.replica_check",
    "keras._options": "_core.reduce_options",
    "keras._tensorflow": "keras._backends.tensorflow",
    "keras._tensorflow_graphs": "keras._backends.tensorflow_graphs",
}
_RENAMED = {
    "Label": "LayerId",
    "Options": "ReduceOptions",
    "Reduction": "ReduceOptions",
    "Window": "AccumulationWindow",
    "_Accumulates": "AccumulatingV1Optimizer",
    "_CombinesUpdates": "AdasumV1Optimizer",
    "_Distributed": "V1Optimizer",
}


class _Finder:
    """It comes last, and so is asked only for modules that have no file."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, former = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == "hvdlib" and former in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        """The default one will do."""

    def exec_module(self, module: ModuleType) -> None:
        former = module.__name__.removeprefix("hvdlib.")
        current = importlib.import_module(f".{_MOVED[former]}", "hvdlib")

        def find(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(current, _RENAMED.get(name, name))

        vars(module)["__getattr__"] = find


@functools.cache
def install() -> None:
    sys.meta_path.append(_Finder())
