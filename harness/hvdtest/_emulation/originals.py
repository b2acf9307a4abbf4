"""The other MPI plugins: recognising one that is loaded, and taking the place of one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import pytest


class _Original(NamedTuple):
    entry_point: str
    module: str  # The one with its hooks.


_ORIGINALS = {
    "pytest-mpi": _Original("pytest_mpi", "pytest_mpi"),
    "mpi-pytest": _Original("mpi-pytest", "pytest_mpi.plugin"),
    "pytest-isolate-mpi": _Original("pytest_isolate_mpi", "pytest_isolate_mpi._plugin"),
}


def install(name: str, config: pytest.Config, parser: pytest.Parser) -> None:
    """Take the place of the plugin `name`. Call in every process, before conftest files load."""
    chosen = name.strip().lower().replace("_", "-")
    if chosen not in _ORIGINALS:
        raise pytest.UsageError(f"ranks_emulate is {name!r}, not one of {', '.join(_ORIGINALS)}")
    # Blocking unregisters it, and keeps a conftest file's `pytest_plugins` from bringing it back.
    # pytest still collects its fixtures, but ours come later and override them.
    for alias in _ORIGINALS[chosen]:
        config.pluginmanager.set_blocked(alias)
    from hvdtest._emulation import mpi_pytest, pytest_isolate_mpi, pytest_mpi

    emulation = {
        "pytest-mpi": pytest_mpi,
        "mpi-pytest": mpi_pytest,
        "pytest-isolate-mpi": pytest_isolate_mpi,
    }[chosen]
    emulation.prepare(config, parser)
    config.pluginmanager.register(emulation, "hvdtest-emulation")


def find_loaded(pluginmanager: pytest.PytestPluginManager) -> str | None:
    """The distribution name of another MPI plugin that is loaded."""
    loaded = {
        getattr(plugin, "__name__", None)
        for plugin in pluginmanager.get_plugins()
        if hasattr(plugin, "pytest_configure")  # mpi-pytest also has a `pytest_mpi`, without hooks.
    }
    return next((name for name, original in _ORIGINALS.items() if original.module in loaded), None)


def is_child_of_other_plugin(environ: Mapping[str, str]) -> bool:
    """Whether mpi-pytest or pytest-isolate-mpi launched this process to run a test."""
    return "_PYTEST_MPI_CHILD_PROCESS" in environ or bool(
        environ.get("PYTEST_ISOLATE_MPI_IS_FORKED")
    )
