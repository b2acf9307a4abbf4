"""Merging what the ranks say about one phase into the one report that pytest sees."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._controller.group_loss import GroupLoss, LossKind, explain
from hvdtest._pytest_internals import (
    ExceptionChainRepr,
    ReprEntryNative,
    ReprFileLocation,
    ReprTraceback,
)
from hvdtest._shared.case import Case
from hvdtest._shared.messages import Outcome, Phase, Result

# The first of these that any rank reports is the outcome of the phase.
_PRECEDENCE = (
    Outcome.FAILED,
    Outcome.SECONDARY,
    Outcome.FAILED_AFTER_BODY,
    Outcome.XFAILED,
    Outcome.SKIPPED,
    Outcome.UNANSWERED,
    Outcome.PASSED,
    Outcome.INJECTED,
)
_CAUSES = (Outcome.FAILED, Outcome.FAILED_AFTER_BODY)
_SECONDARY = (Outcome.SECONDARY, Outcome.UNANSWERED)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")

_Link = tuple[ReprTraceback, ReprFileLocation | None, str | None]


class ReportMerger:
    """Makes the reports of one test. `notes` and `advice` are added to each failure."""

    def __init__(self, config: pytest.Config, case: Case, advice: str = "") -> None:
        self._config = config
        self._case = case
        self._advice = advice
        self.notes: list[str] = []

    def passed(self, when: Phase) -> pytest.TestReport:
        return pytest.TestReport(self._case.nodeid, self._case.location, {}, "passed", None, when)

    def skipped(self, reason: str, when: Phase = "setup") -> pytest.TestReport:
        report = self.passed(when)
        report.outcome = "skipped"
        report.longrepr = (self._case.path, (self._case.location[1] or 0) + 1, f"Skipped: {reason}")
        return report

    def fail(self, report: pytest.TestReport, text: str) -> pytest.TestReport:
        """Fail `report` for a reason that the plugin found, keeping any failure it has."""
        if report.failed:
            report.sections.append(("hvdtest", text))
            return report
        self._fail(report, [], self._crash(text.partition("\n")[0]), [text])
        return report

    def fail_on_findings(self, report: pytest.TestReport) -> None:
        """The checker's, which are the `notes`. An xfail expects these as it does any failure."""
        reason = getattr(report, "wasxfail", None)
        self._fail(report, [], self._crash(self.notes[0].partition("\n")[0]), [])
        if reason is not None:
            report.outcome, report.wasxfail = "skipped", reason

    def merge(
        self, when: Phase, results: Mapping[int, Result], loss: GroupLoss | None = None
    ) -> pytest.TestReport:
        reports = {rank: self._load(result) for rank, result in results.items() if result.report}
        by_outcome = group_ranks({rank: result.outcome for rank, result in results.items()})
        outcome = next((o for o in _PRECEDENCE if o in by_outcome), Outcome.PASSED)
        alike = _CAUSES if outcome in _CAUSES else (outcome,)
        deciding = sorted(rank for rank, result in results.items() if result.outcome in alike)
        first = next((reports[rank] for rank in deciding if rank in reports), None)
        merged = copy.copy(first) if first else self.passed(when)
        _combine(merged, reports, _sections(reports, loss, when))
        merged.when = when
        merged.duration = max((result.duration for result in results.values()), default=0.0)
        merged.stop = merged.start + merged.duration

        if loss is not None and (loss.kind != LossKind.BLOCKED or not merged.failed):
            failures = {r: reports[r] for r in reports if results[r].outcome in _CAUSES}
            crash = self._crash(loss.headline)
            notes = [*explain(loss), *_name_skips(results)]
            self._fail(merged, self._tracebacks(failures), crash, notes)
        elif outcome == Outcome.INJECTED:
            merged.outcome, merged.longrepr = "passed", None
        elif merged.failed:
            failures = {rank: reports[rank] for rank in deciding}
            self._merge_failures(merged, failures, results, loss)
        elif isinstance(merged.longrepr, tuple) and len(deciding) < self._case.spec.size:
            path, line, reason = merged.longrepr
            merged.longrepr = (path, line, f"{reason} (on {name_ranks(deciding)})")
        return merged

    def merge_subtests(self, results: Mapping[int, list[Result]]) -> Iterator[pytest.TestReport]:
        matched: dict[tuple[str, int], dict[int, Result]] = {}
        for rank, logged in sorted(results.items()):
            seen: Counter[str] = Counter()
            for subtest in logged:
                name = str(self._load(subtest).head_line)
                seen[name] += 1
                matched.setdefault((name, seen[name]), {})[rank] = subtest
        for subtests in matched.values():
            yield self.merge("call", subtests)

    def _load(self, result: Result) -> pytest.TestReport:
        assert result.report is not None
        # Loading takes the data apart, and a result may be shown early and then merged.
        data = copy.deepcopy(result.report) if result.report["longrepr"] else dict(result.report)
        report: pytest.TestReport = self._config.hook.pytest_report_from_serializable(
            config=self._config, data=data | {"nodeid": self._case.nodeid}
        )
        return report

    def _merge_failures(
        self,
        merged: pytest.TestReport,
        failures: dict[int, pytest.TestReport],
        results: Mapping[int, Result],
        loss: GroupLoss | None,
    ) -> None:
        notes = []
        others = {rank: result.outcome for rank, result in results.items() if rank not in failures}
        if secondary := [rank for rank, outcome in others.items() if outcome in _SECONDARY]:
            notes.append(f"{name_ranks(secondary)} failed only because of this")
        notes += _name_skips(results)
        if loss is not None:
            notes += explain(loss)
        if self._case.spec.size == 1 and not notes and not self._advice:
            return
        first = next(iter(_fold_failures(failures).values()))
        text = "doctest failed" if "[doctest]" in self._case.location[2] else merged.longreprtext
        crash = getattr(merged.longrepr, "reprcrash", None) or self._crash(text)
        crash = ReprFileLocation(crash.path, crash.lineno, f"{name_ranks(first)}: {crash.message}")
        self._fail(merged, self._tracebacks(failures), crash, notes)

    def _tracebacks(self, failures: dict[int, pytest.TestReport]) -> list[_Link]:
        chain: list[_Link] = []
        for ranks in _fold_failures(failures).values():
            chain.append(_text(f"\n[{name_ranks(ranks)}]"))
            longrepr = failures[ranks[0]].longrepr
            if isinstance(longrepr, ExceptionChainRepr) and not longrepr.sections:
                chain += longrepr.chain
            else:
                chain.append(_text(str(longrepr)))
        return chain

    def _crash(self, message: str) -> ReprFileLocation:
        path, line, _ = self._case.location
        return ReprFileLocation(path, (line or 0) + 1, message)

    def _fail(
        self,
        report: pytest.TestReport,
        chain: list[_Link],
        crash: ReprFileLocation,
        notes: list[str],
    ) -> None:
        # pytest's own chain type, because xdist can carry it and summaries read its last crash.
        footer = "".join(f"\n{note}\n" for note in (*self.notes, *notes, self._advice) if note)
        report.longrepr = ExceptionChainRepr([*chain, (_text(footer.rstrip())[0], crash, None)])
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)


def _name_skips(results: Mapping[int, Result]) -> list[str]:
    by_outcome = group_ranks({rank: result.outcome for rank, result in results.items()})
    return [
        f"{name_ranks(ranks)} had {outcome}"
        for outcome, ranks in by_outcome.items()
        if outcome in (Outcome.SKIPPED, Outcome.XFAILED)
    ]


def _text(text: str) -> _Link:
    entries = [ReprEntryNative([f"{text}\n"])] if text else []
    return ReprTraceback(entries, None, "native"), None, None


def _fold_failures(failures: Mapping[int, pytest.TestReport]) -> dict[str, list[int]]:
    """Failures are identical if place and message are. Arguments and addresses may differ."""

    def signature(report: pytest.TestReport) -> str:
        crash = getattr(report.longrepr, "reprcrash", None)
        text = f"{crash.path}:{crash.lineno}: {crash.message}" if crash else report.longreprtext
        return _ADDRESS.sub("", text)

    return group_ranks({rank: signature(report) for rank, report in failures.items()})


def _sections(
    reports: Mapping[int, pytest.TestReport], loss: GroupLoss | None, when: Phase
) -> list[tuple[str, str]]:
    titles: dict[str, dict[int, str]] = {}
    for rank, report in sorted(reports.items()):
        for title, content in report.sections:
            by_rank = titles.setdefault(title, {})
            by_rank[rank] = by_rank.get(rank, "") + content
    for rank, streams in loss.diagnostics.output.items() if loss else ():
        for stream, content in streams.items():
            if content:
                titles.setdefault(f"Captured {stream} {when}", {})[rank] = content
    return [
        (f"{title} [{name_ranks(ranks)}]", content)
        for title, by_rank in titles.items()
        for content, ranks in group_ranks(by_rank).items()
    ]


def _combine(
    merged: pytest.TestReport,
    reports: Mapping[int, pytest.TestReport],
    sections: list[tuple[str, str]],
) -> None:
    merged.sections = sections
    properties: list[Any] = []
    for _, report in sorted(reports.items()):
        properties += [entry for entry in report.user_properties if entry not in properties]
    merged.user_properties = properties
