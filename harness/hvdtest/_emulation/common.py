"""What the emulations share."""

from __future__ import annotations

import copy
import importlib.machinery
import importlib.util
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from hvdtest._marker import VARIANT_FIXTURE

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def add_options(
    config: pytest.Config, parser: pytest.Parser, options: Mapping[str, Mapping[str, Any]]
) -> None:
    """Add the options that are missing: an installed original has left its own behind."""
    group = parser.getgroup("hvdtest")
    for flag, attributes in options.items():
        if not hasattr(config.option, flag.removeprefix("--").replace("-", "_")):
            group.addoption(flag, **attributes)
    # pytest has taken their values for paths, and is about to look there for conftest files.
    arguments = [
        *config.getini("addopts"),
        *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
        *config.invocation_params.args,
    ]
    parsed = parser.parse_known_args(arguments, copy.copy(config.option))
    config.known_args_namespace.file_or_dir = parsed.file_or_dir


def make_importable(package: str) -> None:
    """Suites ask `pytest.importorskip` whether their plugin is there."""
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        sys.modules[package] = importlib.util.module_from_spec(spec)


def comm_world() -> Intracomm:
    try:
        from mpi4py import MPI
    except ImportError as error:
        pytest.fail(f"this test needs mpi4py: {error}", pytrace=False)
    return MPI.COMM_WORLD


def reject_positional_arguments(item: pytest.Item) -> None:
    if any(mark.args for mark in item.iter_markers("mpi")):
        pytest.fail("the mpi marker takes only keyword arguments", pytrace=False)


def parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def default_to_serial(session: pytest.Session) -> None:
    """Any `ranks` marker in the suite is closer to its tests than this one, and so wins."""
    session.add_marker(pytest.mark.ranks(1))


def declare_sizes(metafunc: pytest.Metafunc, sizes: Sequence[int]) -> None:
    """Have a test multiplied by --ranks-seeds, which happens before its items get their sizes."""
    metafunc.definition.add_marker(pytest.mark.ranks(max(sizes, default=1)))


def set_size(item: pytest.Item, size: int, **options: Any) -> None:
    item.add_marker(pytest.mark.ranks(size, **options))
    if variant := parameters(item).get(VARIANT_FIXTURE):
        parameters(item)[VARIANT_FIXTURE] = replace(variant, size=size)
