"""mpi-pytest: the `parallel` marker gives a test its sizes, and other tests are serial."""

from __future__ import annotations

import importlib
import numbers
import os
import re
import sys
import warnings
from collections.abc import Iterable

import pytest

from hvdtest import _marker
from hvdtest._emulation import common
from hvdtest._settings import SETTINGS

_DEFAULT_SIZE = 3
_LIMIT_VARIABLE = "PYTEST_MPI_MAX_NPROCS"
_PARAMETER = "_nprocs"  # Some conftest files read it.


def prepare(config: pytest.Config, parser: pytest.Parser) -> None:
    common.make_importable("pytest_mpi")
    package = vars(importlib.import_module("pytest_mpi"))
    if "parallel_assert" not in package:
        # The name is both a module and, in the package, that module's function.
        sys.modules["pytest_mpi.parallel_assert"] = sys.modules[__name__]
        package["parallel_assert"] = parallel_assert


def parallel_assert(assertion: object, msg: str = "", *, participating: bool = True) -> None:
    """Fail on every rank if `assertion` is false on one that participates. All must call it."""
    __tracebackhide__ = True
    if participating and callable(assertion):
        warnings.warn("give parallel_assert a value, not a function", FutureWarning, stacklevel=2)
        assertion = assertion()
    holds = common.comm_world().allgather(not participating or bool(assertion))
    if failed := [rank for rank, value in enumerate(holds) if not value]:
        raise AssertionError(f"the assertion is false on ranks {failed}\n{msg}")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"parallel(nprocs={_DEFAULT_SIZE}): run the test at that size, or those sizes."
    )
    config.addinivalue_line("markers", "parallel[match]: tests of the size that the run was given.")
    # --strict-markers checks -m, also in ranks that collect no file with tests of that size.
    for size in re.findall(r"parallel\[(\d+)\]", config.option.markexpr):
        _declare(config, int(size))


def _declare(config: pytest.Config, size: int) -> None:
    if (line := f"parallel[{size}]: tests of that size.") not in config.getini("markers"):
        config.addinivalue_line("markers", line)


def pytest_sessionstart(session: pytest.Session) -> None:
    common.default_to_serial(session)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (mark := metafunc.definition.get_closest_marker("parallel")) is None:
        return
    sizes = _sizes(mark)
    limit = os.environ.get(_LIMIT_VARIABLE)
    # The original holds only a function's own marker to the limit.
    if limit and mark in metafunc.definition.own_markers and max(sizes) > int(limit):
        raise pytest.UsageError(
            f"{metafunc.definition.name} needs {max(sizes)} ranks, and {_LIMIT_VARIABLE} is {limit}"
        )
    common.declare_sizes(metafunc, sizes)
    if len(sizes) > 1:
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, sizes, ids=[f"nprocs={size}" for size in sizes])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    matching = config.stash[SETTINGS].sizes or (1,)
    for item in items:
        if _PARAMETER in common.parameters(item):
            common.set_size(item, common.parameters(item)[_PARAMETER])
        elif mark := item.get_closest_marker("parallel"):
            size, *others = _sizes(mark)
            if others:
                raise pytest.UsageError(
                    f"{item.nodeid}: a parameter or a unittest method can have only one size"
                )
            common.set_size(item, size)
        size = _marker.describe(item).spec.size
        _declare(config, size)
        item.add_marker(f"parallel[{size}]")
        if size in matching:
            item.add_marker("parallel[match]")


def _sizes(mark: pytest.Mark) -> list[int]:
    given = [*mark.args, *mark.kwargs.values()] or [_DEFAULT_SIZE]
    sizes = list(given[0]) if isinstance(given[0], Iterable) else given
    valid = sizes and all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes)
    if not valid or len(given) > 1 or mark.kwargs.keys() - {"nprocs"}:
        raise pytest.UsageError(
            "the parallel marker takes one argument, nprocs: a positive integer or a list of them"
        )
    return [int(size) for size in sizes]
