"""What programs import from `horovod.common`, although hvdlib itself has no use for it."""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from hvdlib._core import queries

__all__ = [
    *("ccl_built", "check_extension", "check_installed_version", "cuda_built", "ddl_built", "env"),
    *("extension_available", "get_ext_suffix", "gloo_built", "gpu_available", "is_iterable"),
    *("is_version_greater_equal_than", "mpi_built", "nccl_built", "num_rank_is_power_2"),
    *("rocm_built", "split_list"),
]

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


def _ask(query: Callable[[], T], verbose: bool = False) -> T:
    return query()


ccl_built = partial(_ask, queries.ccl_built)
cuda_built = partial(_ask, queries.cuda_built)
ddl_built = partial(_ask, queries.ddl_built)
gloo_built = partial(_ask, queries.gloo_built)
mpi_built = partial(_ask, queries.mpi_built)
nccl_built = partial(_ask, queries.nccl_built)
rocm_built = partial(_ask, queries.rocm_built)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether hvdlib serves this framework, and it is installed."""
    return ext_base_name in ("torch", "tensorflow") and find_spec(ext_base_name) is not None


def check_extension(*arguments: object) -> None:
    """There is no extension for each framework that could be missing."""


def check_installed_version(name: str, version: str, exception: object = None) -> None:
    """hvdlib is not compiled against any framework, so no version can mismatch."""


def get_ext_suffix() -> str:
    return str(sysconfig.get_config_var("EXT_SUFFIX"))


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Compares the first three numbers, so that a build's suffix does not count."""
    given, wanted = ([*map(int, re.findall(r"\d+", text)), 0, 0][:3] for text in (ver, target))
    return given >= wanted


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank & (num_rank - 1) == 0


def is_iterable(x: Any) -> bool:
    try:
        iter(x)
    except TypeError:
        return False
    return True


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
