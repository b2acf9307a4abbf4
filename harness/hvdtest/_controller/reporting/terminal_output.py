"""Passing messages, and the ranks' warnings and JUnit properties, to pytest's reporters."""

from __future__ import annotations

import builtins
import warnings
from collections.abc import Mapping

import pytest

from _hvdbase.ranks import name_ranks
from hvdtest._controller.console import REPORTING
from hvdtest._integrations import junit
from hvdtest._shared import messages as m


def say(config: pytest.Config, text: str) -> None:
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        with REPORTING:
            terminal.write(f"\n{text}\n", flush=True)


def pass_on(
    config: pytest.Config, records: Mapping[int, m.Records], size: int, when: str, nodeid: str
) -> None:
    """Show each warning once, with the ranks that gave it."""
    ranks: dict[m.RecordedWarning, list[int]] = {}
    for rank, recorded in sorted(records.items()):
        with REPORTING:
            junit.add(config, nodeid, recorded.suite_properties, recorded.test_attributes)
        for warning in recorded.warnings:
            ranks.setdefault(warning, []).append(rank)
    for warning, givers in ranks.items():
        label = f" [{name_ranks(givers)}]" if size > 1 else ""
        warn(config, warning, label, when, nodeid)


def warn(
    config: pytest.Config, warning: m.RecordedWarning, label: str, when: str, nodeid: str
) -> None:
    category = getattr(builtins, warning.category, None) or type(warning.category, (Warning,), {})
    message = warnings.WarningMessage(
        category(warning.message + label), category, warning.filename, warning.lineno
    )
    details = {"warning_message": message, "when": when, "nodeid": nodeid, "location": None}
    with REPORTING:
        config.hook.pytest_warning_recorded.call_historic(kwargs=details)
