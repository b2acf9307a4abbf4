"""pytest-mpi: every test runs on the whole job, and markers say which ones to leave out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from hvdtest._emulation import common
from hvdtest._settings import SETTINGS

_OPTIONS = {
    "--with-mpi": {"action": "store_true", "help": "also run mpi tests; implied by several ranks"},
    "--only-mpi": {"action": "store_true", "help": "run mpi tests, and skip the others"},
}
_MARKERS = (
    "mpi(min_size=None): run the test only with MPI, and on at least that many ranks.",
    "mpi_skip: skip the test in runs with MPI.",
    "mpi_break: an older name for mpi_skip.",
    "mpi_xfail: expect the test to fail in runs with MPI.",
)


def prepare(config: pytest.Config, parser: pytest.Parser) -> None:
    common.add_options(config, parser, _OPTIONS)
    common.make_importable("pytest_mpi")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)
    # --with-mpi would cancel --only-mpi.
    if max(config.stash[SETTINGS].sizes, default=1) > 1 and not config.option.only_mpi:
        config.option.with_mpi = True
    # Only now, so that these hooks precede those of conftest files, as the original's do.
    config.pluginmanager.register(_Selection())


class _Selection:
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        for item in items:
            words = item.keywords  # So a folder or a parameter named `mpi` counts as the marker.
            if config.option.with_mpi:
                if "mpi_skip" in words or "mpi_break" in words:
                    item.add_marker(pytest.mark.skip(reason="marked as not for runs with MPI"))
                if "mpi_xfail" in words:
                    item.add_marker(pytest.mark.xfail(reason="marked as failing with MPI"))
            elif config.option.only_mpi:
                if "mpi" not in words:
                    item.add_marker(pytest.mark.skip(reason="left out by --only-mpi"))
            elif "mpi" in words:
                item.add_marker(pytest.mark.skip(reason="needs --ranks, a launcher or --with-mpi"))

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item.config.option.with_mpi or item.config.option.only_mpi:
            common.reject_positional_arguments(item)
            for mark in item.iter_markers("mpi"):
                size, least = common.comm_world().size, mark.kwargs.get("min_size") or 1
                if size < least:
                    pytest.skip(f"needs at least {least} ranks, and has {size}")


@pytest.fixture
def mpi_tmp_path(tmp_path: Path) -> Path:
    """Rank 0's `tmp_path`, on every rank."""
    return Path(common.comm_world().bcast(str(tmp_path)))


@pytest.fixture
def mpi_tmpdir(tmpdir: Any) -> Any:
    """Rank 0's `tmpdir`, on every rank."""
    return type(tmpdir)(common.comm_world().bcast(str(tmpdir)))


@pytest.fixture
def mpi_file_name(tmp_path: Path, request: pytest.FixtureRequest) -> str:
    """The name of an HDF5 file that does not exist yet, the same on every rank."""
    return str(common.comm_world().bcast(str(tmp_path / f"{request.node}.hdf5")))
