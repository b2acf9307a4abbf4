"""Horovod's submodules, such as `mpi_ops`, as views of an adapter's names.

Programs import from them, and also reach them as attributes, as in `hvd.mpi_ops.Sum`.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each submodule, its names. A name alone is the adapter's, "*" stands for all the public ones,
# and "name=module:attribute" comes from elsewhere.
Layout = Mapping[str, tuple[str, ...]]

_COMPRESSION = (
    "Compression",
    "Compressor=hvdlib._core.compression:BaseCompressor",
    "NoneCompressor=hvdlib._core.compression:NoCompression",
    "FP16Compressor=._compression:FP16Compressor",
    "BF16Compressor=._compression:BF16Compressor",
)
TORCH: Layout = {
    "compression": _COMPRESSION,
    "functions": ("*",),
    "mpi_ops": ("*",),
    "optimizer": ("DistributedOptimizer",),
    "sync_batch_norm": ("SyncBatchNorm",),
}
TENSORFLOW: Layout = {
    "compression": _COMPRESSION,
    "functions": ("*",),
    "mpi_ops": ("*", "_allreduce=._collectives:sum_by_default"),
    "sync_batch_norm": ("SyncBatchNormalization",),
}


def provide(adapter: str, layout: Layout) -> None:
    for submodule, entries in layout.items():
        module = _view(adapter, f"{adapter}.{submodule}", entries)
        sys.modules[module.__name__] = module
        setattr(sys.modules[adapter], submodule, module)


def _view(adapter: str, module_name: str, entries: tuple[str, ...]) -> ModuleType:
    origins = {}
    for entry in entries:
        for named in sys.modules[adapter].__all__ if entry == "*" else [entry]:
            name, _, origin = named.partition("=")
            origins[name] = origin or f"{adapter}:{name}"

    # On demand, because one of the names would import Keras.
    def find(name: str) -> Any:
        if name not in origins:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        source, _, attribute = origins[name].partition(":")
        return getattr(importlib.import_module(source, adapter), attribute)

    module = ModuleType(module_name)
    vars(module).update(
        __all__=[name for name in origins if not name.startswith("_")],
        __dir__=lambda: list(origins),
        __getattr__=find,
        __spec__=ModuleSpec(module_name, None),
    )
    return module
