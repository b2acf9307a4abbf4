"""What programs import from `horovod.common`, although hvdlib itself has no use for it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TypeVar

from hvdlib._core.queries import cuda_built

__all__ = ["check_extension", "env", "extension_available", "gpu_available", "split_list"]

T = TypeVar("T")


class HorovodVersionMismatchError(ImportError):
    """hvdlib is not compiled against any framework, so no version can mismatch."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(name, version, installed_version)
        self.name = name
        self.version = version
        self.installed_version = installed_version

    def __str__(self) -> str:
        return (
            f"{self.name} is at {self.version}, but Horovod was built for {self.installed_version}"
        )


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether hvdlib serves this framework, and it is installed."""
    return ext_base_name in ("torch", "tensorflow") and find_spec(ext_base_name) is not None


def check_extension(*arguments: object) -> None:
    """There is no extension for each framework that could be missing."""


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return extension_available(ext_base_name) and bool(cuda_built())


def split_list(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """Consecutive parts, of which the first get the spare items."""
    each, spare = divmod(len(items), count)
    starts = [part * each + min(part, spare) for part in range(count + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(count)]


@contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Sets environment variables for a while. Those given as None are left alone."""
    given = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            os.environ.pop(name, None)
        os.environ.update(before)
