"""Acting on a library once a test has imported it, and not importing it otherwise."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[ModuleType], None]) -> Callable[[], None]:
    """Call back now or later. Returns a function that cancels this."""
    if name in sys.modules:
        callback(sys.modules[name])
        return lambda: None
    sys.meta_path.insert(0, finder := _Finder(name, callback))

    def cancel() -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)

    return cancel


class _Finder:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        # mpi4py has a finder of its own.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        if (spec := next(filter(None, specs), None)) is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self._callback(module)

        loader.exec_module = execute_and_call
        return spec
