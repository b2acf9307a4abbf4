"""Makes "hvdlib" a backend name of torch.distributed.

Every `import torch` runs this through an entry point. So it lies outside `hvdlib`, which is
imported only when a group is made.
"""

from __future__ import annotations

import atexit
import importlib
import sys
from collections.abc import KeysView
from contextlib import suppress
from typing import Any

NAME = "hvdlib"
_PACKAGE = "hvdlib.torch._distributed"


class _Plugins(dict[str, Any]):
    """If torch sees any plugin here, a group such as "cpu:gloo" is left without a default backend.
    Installing hvdlib must not change other backends' groups."""

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(options: Any, backend_options: Any) -> Any:
    return importlib.import_module(_PACKAGE).create_group(options)


def _at_exit() -> None:
    """Registered early so that it runs late: the program's own handlers may use their groups."""
    if jobs := sys.modules.get(f"{_PACKAGE}.jobs"):
        jobs.end_all()


def register() -> None:
    distributed = importlib.import_module("torch.distributed")
    if distributed.is_available() and NAME not in distributed.Backend.backend_list:
        backends = distributed.Backend
        backends._plugins = _Plugins(backends._plugins)
        backends.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        atexit.register(_at_exit)


def autoload() -> None:
    """An error here would break `import torch`. `import hvdlib.torch` shows it."""
    with suppress(Exception):
        register()
