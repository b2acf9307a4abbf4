"""Turning what pytest says on one rank into plain data for the controller."""

from __future__ import annotations

import warnings
from typing import Any

import pytest

from hvdtest._errors import InjectedFaultError, PeerStoppedError, is_secondary
from hvdtest._shared.messages import Outcome, RecordedWarning


def classify(report: pytest.TestReport, error: BaseException | None) -> Outcome:
    if isinstance(error, InjectedFaultError):
        return Outcome.INJECTED
    if report.skipped:
        return Outcome.XFAILED if hasattr(report, "wasxfail") else Outcome.SKIPPED
    if report.passed:
        return Outcome.PASSED
    if error is not None and is_secondary(error):
        return Outcome.UNANSWERED if _is_unanswered_gather(error) else Outcome.SECONDARY
    if error is None and report.when == "call":
        return Outcome.FAILED_AFTER_BODY
    if isinstance(error, pytest.fail.Exception) and str(error).startswith("Unexpected success"):
        return Outcome.FAILED_AFTER_BODY
    return Outcome.FAILED


def _is_unanswered_gather(error: BaseException | None) -> bool:
    return isinstance(error, PeerStoppedError) or (
        error is not None and isinstance(error.__cause__, PeerStoppedError)
    )


def serialize(
    config: pytest.Config, report: pytest.TestReport | pytest.CollectReport
) -> dict[str, Any]:
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return {name: _plain(value) for name, value in data.items()}


def record(warning: warnings.WarningMessage) -> RecordedWarning:
    return RecordedWarning(
        warning.category.__name__, str(warning.message), warning.filename, warning.lineno
    )


def _plain(value: Any) -> Any:
    """Tests and plugins attach arbitrary objects to reports; those travel as text."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_plain(member) for member in value]
    if isinstance(value, tuple):
        return tuple(_plain(member) for member in value)
    return str(value)
