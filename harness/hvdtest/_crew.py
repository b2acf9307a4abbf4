"""The life of a group: collection, its tests, and the end of its processes."""

from __future__ import annotations

import contextlib
import difflib
import signal
import time

from hvdtest import _coverage
from hvdtest import _messages as m
from hvdtest._group import Group, StartError
from hvdtest._names import fold, name_ranks
from hvdtest._round import Breakdown, QuitError, describe_deaths
from hvdtest._spawn import Processes
from hvdtest._verdict import explain

_MOST_DIFFERENCES = 20
# Ranks that are well need this long to follow one that met a collection error.
_COLLECTION_GRACE = 20.0


class DifferenceError(StartError):
    """The ranks collected different tests."""


class Crew:
    """A group and, unless the user launched it, the processes behind it."""

    def __init__(self, group: Group, processes: Processes | None) -> None:
        self.group = group
        self.processes = processes
        self.collected: dict[int, m.Collected] = {}
        self.nodeids: frozenset[str] = frozenset()
        self.size_in_use = group.size
        self.welcomed = False
        self.orderly = False  # Every worker has finished its session.

    def collect(self, welcome: m.Welcome, patience: float) -> None:
        """Raises `StartError` unless every rank answers, with an error or with the same tests."""
        everyone = range(self.group.size)
        self.group.tell(everyone, welcome)
        self.welcomed = True
        deadline = time.monotonic() + patience
        while late := [rank for rank in everyone if rank not in self.collected]:
            match self.group.next_event(deadline):
                case (rank, m.Collected() as collected):
                    self.collected[rank] = collected
                    if _errors(collected):
                        deadline = min(deadline, time.monotonic() + _COLLECTION_GRACE)
                case (rank, m.Quit() as message):
                    raise QuitError(rank, message)
                case (_, m.Died()):
                    raise self._start_error(describe_deaths(self.group.deaths), late)
                case None:
                    raise self._start_error(f"timed out on {name_ranks(late)}", late)
        self.nodeids = frozenset(self.collected[0].nodeids)
        views = fold({rank: frozenset(c.nodeids) for rank, c in self.collected.items()})
        if len(views) > 1:
            raise DifferenceError("\n".join([_difference(views), *self._collection_errors()]))

    def _start_error(self, headline: str, late: list[int]) -> StartError:
        evidence = self.group.inspect(late)
        paragraphs = explain(Breakdown("crash", f"during collection, {headline}", evidence))
        outputs = {rank: "".join(streams.values()) for rank, streams in evidence.output.items()}
        for output, ranks in fold(outputs).items():
            paragraphs += [f"Output of {name_ranks(ranks)}:\n{output}"] * bool(output)
        return StartError("\n\n".join(paragraphs + self._collection_errors()))

    def _collection_errors(self) -> list[str]:
        errors = fold({rank: _errors(collected) for rank, collected in self.collected.items()})
        return [f"[{name_ranks(ranks)}]\n{text}" for text, ranks in errors.items() if text]

    def explain_absence(self, nodeid: str) -> str:
        similar = difflib.get_close_matches(nodeid, sorted(self.nodeids))
        return "\n".join(
            [
                "the ranks did not collect this test",
                "Its id, and whether it exists, must not depend on the process or the job's size.",
                *(f"They have {other}" for other in similar),
                *self._collection_errors(),
            ]
        )

    def finish(self, patience: float) -> str:
        """End the ranks' sessions, and return what went wrong in doing so."""
        ranks = self.group.alive
        self.group.tell(ranks, m.Finish())
        deadline = time.monotonic() + patience
        goodbyes: dict[int, m.Goodbye] = {}
        while len(goodbyes) < len(ranks):
            match self.group.next_event(deadline):
                case (rank, m.Goodbye() as goodbye):
                    goodbyes[rank] = goodbye
                    _coverage.absorb(goodbye.coverage)
                case None | (_, m.Died()):
                    break
        errors = fold({rank: goodbye.error for rank, goodbye in goodbyes.items() if goodbye.error})
        problems = [f"[{name_ranks(ranks)}]\n{error}" for error, ranks in errors.items()]
        self.orderly = len(goodbyes) == len(ranks)
        if self.orderly and self.processes is not None:
            self.group.tell(ranks, m.Exit(0, orderly=True))
            # Once one rank has crashed, the others may wait for it in MPI_Finalize.
            while self.group.alive and (event := self.group.next_event(deadline)):
                if isinstance(event[1], m.Died) and event[1].status != 0:
                    break
        deaths = {r: d for r, d in self.group.deaths.items() if r in ranks and d.status != 0}
        late = [r for r in self.group.alive if self.processes is not None or r not in goodbyes]
        if deaths or late:
            headline = describe_deaths(deaths) if deaths else f"timed out on {name_ranks(late)}"
            problems += explain(Breakdown("crash", headline, self.group.inspect([*deaths, *late])))
        return "\n\n".join(["the ranks did not exit cleanly", *problems]) if problems else ""

    def interrupt(self, patience: float) -> None:
        """Let fixtures clean up after Ctrl-C, as in one process. A second one ends the wait."""
        if self.processes is not None:  # A launcher forwards the signal itself.
            self.group.tell_guardians(self.group.alive, m.Signal(signal.SIGINT))
        deadline = time.monotonic() + patience
        late = set(self.group.alive)
        with contextlib.suppress(KeyboardInterrupt):
            self.group.tell(late, m.Finish())
            while late and (event := self.group.next_event(deadline)):
                if isinstance(event[1], m.Goodbye | m.Died):
                    late.discard(event[0])

    def dismiss(self) -> None:
        """Kill what is left of a group that the plugin started."""
        if self.processes is not None:
            self.group.close()
            self.processes.end()


def _errors(collected: m.Collected) -> str:
    texts = [text for text in (collected.error, *collected.failures) if text]
    return "\n".join(texts)


def _difference(views: dict[frozenset[str], list[int]]) -> str:
    common = frozenset.intersection(*views)
    lines = ["the ranks collected different tests"]
    for nodeids, ranks in views.items():
        extra = sorted(nodeids - common)
        lines += [f"  only on {name_ranks(ranks)}: {name}" for name in extra[:_MOST_DIFFERENCES]]
        if len(extra) > _MOST_DIFFERENCES:
            lines.append(f"  and {len(extra) - _MOST_DIFFERENCES} more on {name_ranks(ranks)}")
    return "\n".join(lines)
