"""Measuring ranks as the controller is measured, and adding their data to its own.

This serves `coverage run` and pytest-cov alike, and leaves no files to combine.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest
    from coverage import Coverage

_OPTIONS = ("branch", "concurrency", "include", "omit", "relative_files", "source", "source_pkgs")
_merging = threading.Lock()


def current() -> Coverage | None:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if hasattr(module, "Coverage") else None  # type: ignore[union-attr]


def describe() -> dict[str, Any] | None:
    """The settings of this process's measurement, if there is one."""
    if (measurement := current()) is None:
        return None
    options = {name: measurement.get_option(f"run:{name}") for name in _OPTIONS}
    return {"file": measurement.config.config_file or False, "options": options}


def describe_command_line_run() -> dict[str, Any] | None:
    """As `describe`, under a launcher's `coverage run`, where each rank saves its own data."""
    if (measurement := current()) is None:
        return None
    if not measurement.get_option("run:parallel"):
        raise ValueError("the ranks would overwrite one coverage file; use `coverage run -p`")
    return {**(describe() or {}), "data_file": measurement.get_option("run:data_file")}


@contextlib.contextmanager
def measured(settings: dict[str, Any] | None) -> Iterator[None]:
    """Give a launched job's controller a data file, for the groups that it starts."""
    measurement = start(settings, settings["data_file"] if settings else None)
    try:
        yield
    finally:
        if measurement is not None:
            measurement.stop()
            measurement.save()


def start(settings: dict[str, Any] | None, data_file: str | None = None) -> Coverage | None:
    """Start measuring, unless this process has been told to by other means."""
    if settings is None or current() is not None:
        return None
    from coverage import Coverage

    measurement = Coverage(data_file=data_file, config_file=settings["file"])
    for name, value in settings["options"].items():
        measurement.set_option(f"run:{name}", value)
    measurement.set_option("run:parallel", data_file is not None)
    _expect_gaps(measurement)
    measurement.start()
    return measurement


def finish(measurement: Coverage | None) -> bytes | None:
    if measurement is None:
        return None
    measurement.stop()
    return measurement.get_data().dumps()


def merge(serialized: bytes | None) -> None:
    if serialized is None or (measurement := current()) is None:
        return
    from coverage import CoverageData

    data = CoverageData(no_disk=True)
    data.loads(serialized)
    if data.measured_files():
        with _merging:
            _expect_gaps(measurement)
            measurement.get_data().update(data)


def _expect_gaps(measurement: Coverage) -> None:
    """What one process never imports may well be measured in another."""
    gaps = ["no-data-collected", "module-not-imported", "module-not-measured"]
    measurement.set_option(
        "run:disable_warnings", sorted({*measurement.config.disable_warnings, *gaps})
    )


def disable_pytest_cov(config: pytest.Config) -> None:
    """Each rank's copy would erase, combine and report the same files."""
    if getattr(config.known_args_namespace, "cov_source", None):
        config.known_args_namespace.cov_source = []
