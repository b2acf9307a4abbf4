"""Horovod's submodules, such as `mpi_ops`, as views of an adapter's names."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hvdlib._core.compression import BaseCompressor


def add_submodule(adapter: str, name: str, exported: Iterable[str], **others: Any) -> None:
    """It has the adapter's names in `exported`, and `others`.

    Programs import from it, and also reach it as an attribute, as in `hvd.mpi_ops.Sum`.
    """
    package, exported = sys.modules[adapter], list(exported)
    names = [*exported, *others]

    # On demand, because one of the names would import Keras.
    def find(attribute: str) -> Any:
        if attribute not in exported:
            raise AttributeError(f"module '{adapter}.{name}' has no attribute {attribute!r}")
        return getattr(package, attribute)

    public = [each for each in names if not each.startswith("_")]
    hooks = {"__all__": public, "__dir__": lambda: names, "__getattr__": find}
    module = sys.modules[f"{adapter}.{name}"] = ModuleType(f"{adapter}.{name}")
    vars(module).update(others, **hooks, __spec__=ModuleSpec(module.__name__, None))
    setattr(package, name, module)


def add_common_submodules(adapter: str, **mpi_ops: Any) -> None:
    """Those that both `horovod.torch` and `horovod.tensorflow` have."""
    package = sys.modules[adapter]
    add_submodule(adapter, "functions", package.__all__)
    add_submodule(adapter, "mpi_ops", package.__all__, **mpi_ops)
    add_submodule(
        adapter,
        "compression",
        ["Compression"],
        Compressor=BaseCompressor,
        NoneCompressor=package.Compression.none,
        FP16Compressor=package.Compression.fp16,
        BF16Compressor=package.Compression.bf16,
    )
