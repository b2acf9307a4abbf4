"""Works through the sections, keeping a job alive for as long as the next section needs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hvdbench._rank.worker import MODELS
from hvdbench._report.columns import case_name
from hvdbench._report.results import Report, Row
from hvdbench._report.table import Table
from hvdbench._report.targets import judge
from hvdbench._run.environments import separate_cores
from hvdbench._run.implementations import Contender, Setup
from hvdbench._run.launched import LaunchedGroup, World
from hvdbench._run.measure import Group, Trial, measure
from hvdbench._run.plan import Entry, Section
from hvdbench._run.spawned import SpawnedGroup


@dataclass(frozen=True)
class _JobKey:
    setup: Setup
    ranks: int
    layout: tuple[int, ...]
    cpus: tuple[int, ...]
    timeout: float


class Session:
    def __init__(self, report: Report, table: Table, world: World | None, gpus: int) -> None:
        self._report, self._table, self._world, self._gpus = report, table, world, gpus
        self._groups: dict[_JobKey, Group] = {}
        self._batches_done = self._batches = 0

    def run(self, sections: Sequence[Section], save: Callable[[], None]) -> None:
        """`save` is called after each section, so that a killed run leaves what it had."""
        self._batches = sum(len(section.batches) for section in sections)
        try:
            for number, section in enumerate(sections, 1):
                self._keep_only({self._job_key(section, each) for each in section.contenders})
                self._run_section(section, f"[{number}/{len(sections)}] ")
                save()
            self._report.complete = True
        finally:
            self._table.progress()
            # Launched ranks close a group together, which one that is leaving alone cannot do.
            if self._world is None or self._report.complete:
                self._keep_only(set())

    def _run_section(self, section: Section, place: str) -> None:
        batches = [[self._row(section, entry) for entry in batch] for batch in section.batches]
        self._table.section([row for rows in batches for row in rows], place)
        for entries, rows in zip(section.batches, batches, strict=True):
            self._batches_done += 1
            trials = []
            for entry, row in zip(entries, rows, strict=True):
                row.batch = self._batches_done
                trials.append(Trial(row, entry, self._group(section, entry.contender)))
            measure(trials, section.run.repeats, partial(self._show, case_name(rows[0])))
            self._report.rows += rows
            for target in section.run.targets:
                self._report.targets += judge(target, rows)
            self._table.rows(rows)

    def _show(self, case: str, step: str) -> None:
        self._table.progress(f"{self._batches_done} of {self._batches}: {case}: {step}")

    def _row(self, section: Section, entry: Entry) -> Row:
        run, contender = section.run, entry.contender
        own = "one CPU each" if self._cpus(section) else "not bound to CPUs"
        if self._shares_gpus(section):
            own = f"sharing {self._gpus} GPU{'s' * (self._gpus > 1)}"
        return Row(
            run.name,
            section.operation,
            run.device,
            section.ranks,
            entry.dtype,
            entry.size,
            contender.name,
            contender.role,
            binding="placed by mpirun" if self._world else own,
            yardstick=contender.yardstick,
            hosts="+".join(map(str, section.layout)),
            status="missing" if contender.missing else "ok",
            reason=contender.missing or "",
        )

    def _group(self, section: Section, contender: Contender) -> Group | None:
        if contender.missing:
            return None
        key = self._job_key(section, contender)
        if key not in self._groups:
            self._groups[key] = (
                LaunchedGroup(key.setup, self._world, key.timeout)
                if self._world
                else SpawnedGroup(key.setup, key.ranks, key.cpus, key.timeout, key.layout)
            )
        return self._groups[key]

    def _keep_only(self, wanted: set[_JobKey]) -> None:
        for key in [key for key in self._groups if key not in wanted]:
            self._groups.pop(key).close()

    def _cpus(self, section: Section) -> tuple[int, ...]:
        """Training is left unbound, as people run it: its reductions have a thread of their own."""
        bound = section.run.bind and section.operation not in MODELS and section.run.device == "cpu"
        return tuple(separate_cores(section.ranks)) if bound and self._world is None else ()

    def _shares_gpus(self, section: Section) -> bool:
        return section.run.device == "cuda" and self._world is None and section.ranks > self._gpus

    def _job_key(self, section: Section, contender: Contender) -> _JobKey:
        cpus = () if contender.setup.threaded else self._cpus(section)
        setup = replace(contender.setup, shares_gpus=self._shares_gpus(section))
        return _JobKey(setup, section.ranks, section.layout, cpus, section.run.timeout)
