"""Getting what ranks record into the JUnit file, through pytest's private writer of it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

import pytest

from hvdtest._pytest_internals import JUNIT_WRITER

_LABEL = re.compile(r"\[ranks? [-\d, ]+\]$")


class Recorder:
    """Replaces the writer on a rank, for `record_testsuite_property` and its like."""

    def __init__(self, config: pytest.Config) -> None:
        self.family = config.getini("junit_family")
        self.properties: list[tuple[str, str]] = []
        self.attributes: list[tuple[str, str]] = []
        config.stash[JUNIT_WRITER] = self  # type: ignore[misc]
        config.pluginmanager.register(self)  # pytest unregisters what it finds in the stash.

    def add_global_property(self, name: str, value: object) -> None:
        self.properties.append((str(name), str(value)))

    def node_reporter(self, _: object) -> Recorder:
        return self

    def add_attribute(self, name: str, value: object) -> None:
        self.attributes.append((str(name), str(value)))


def add(
    config: pytest.Config,
    nodeid: str,
    properties: Iterable[tuple[str, str]],
    attributes: Iterable[tuple[str, str]],
) -> None:
    if writer := config.stash.get(JUNIT_WRITER, None):
        for name, value in properties:
            writer.add_global_property(name, value)
            if writer.global_properties.count(writer.global_properties[-1]) > 1:
                writer.global_properties.pop()  # Each rank and group runs a session fixture.
        for name, value in attributes:
            writer.node_reporter(nodeid).add_attribute(name, value)


def label_output(config: pytest.Config) -> None:
    """The writer joins a report's sections without their titles, which name the ranks."""
    writer = config.stash.get(JUNIT_WRITER, None)
    for hook in config.hook.pytest_runtest_logreport.get_hookimpls():
        if writer is not None and hook.plugin is writer:
            hook.function = lambda report: writer.pytest_runtest_logreport(_labelled(report))  # type: ignore[misc]


def _labelled(report: pytest.TestReport) -> Any:
    if not any(_LABEL.search(title) for title, _ in report.sections):
        return report
    labelled = copy.copy(report)
    labelled.sections = [
        (title, f"{label[0]}\n{text.removesuffix(chr(10))}\n" if label else text)
        for title, text in report.sections
        for label in [_LABEL.search(title)]
    ]
    return labelled
