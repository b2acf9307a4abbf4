"""The life of a group of workers: collection, its tests, and the end of its processes."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from typing import TypeVar

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._controller.connections import Connections, Debugged, StartError
from hvdtest._controller.group_loss import GroupLoss, LossKind, QuitError, describe_deaths, explain
from hvdtest._controller.groups.processes import Processes
from hvdtest._controller.scheduling.matching import Test, align
from hvdtest._controller.scheduling.run import Limits
from hvdtest._controller.scheduling.scheduler import Scheduler
from hvdtest._integrations import coverage_data
from hvdtest._shared import messages as m

_Answer = TypeVar("_Answer")
# How long the other ranks may take to collect, once one has had a collection error.
_COLLECTION_GRACE = 20.0


class WorkerGroup:
    """The ranks that run tests together. `processes` is `None` if the user launched them."""

    def __init__(self, connections: Connections, processes: Processes | None) -> None:
        self.connections = connections
        self.processes = processes
        self.collected: dict[int, m.Collected] = {}
        self.tests: list[Test] = []
        self.configured = False
        self.orderly = False  # Every worker has finished its session.
        self.scheduler: Scheduler

    def collect(
        self,
        configure: m.Configure,
        timeout: float,
        lag: float,
        prepare: Callable[[Test], tuple[Limits, str]],
    ) -> None:
        """Raises `StartError` unless every rank answers, and within `lag` of the first."""
        everyone = range(self.connections.size)
        self.scheduler = Scheduler(self.connections, prepare)
        self.connections.send(everyone, configure)
        self.configured = True
        deadline = time.monotonic() + timeout
        while late := [rank for rank in everyone if rank not in self.collected]:
            match self.connections.next_event(deadline):
                case (rank, m.Collected() as collected):
                    self.collected[rank] = collected
                    wait = _COLLECTION_GRACE if _errors(collected) else lag
                    deadline = min(deadline, time.monotonic() + wait)
                case (rank, m.Quit() as message):
                    self.scheduler.leave(rank, message)
                    if len(self.scheduler.done) == self.connections.size:
                        raise QuitError(rank, message)
                    self.collected[rank] = m.Collected([], [], [], [], m.Records(), None)
                case (_, Debugged()):
                    self.connections.serve_prompt()
                    deadline = time.monotonic() + timeout
                case (_, m.Died()):
                    raise self._start_error(describe_deaths(self.connections.deaths), late)
                case None:
                    raise self._start_error(f"timed out on {name_ranks(late)}", late)
        self.tests = align({rank: collected.cases for rank, collected in self.collected.items()})

    def _start_error(self, headline: str, late: list[int]) -> StartError:
        diagnostics = self.connections.inspect(late)
        paragraphs = explain(
            GroupLoss(LossKind.CRASH, f"during collection, {headline}", diagnostics)
        )
        outputs = {rank: "".join(streams.values()) for rank, streams in diagnostics.output.items()}
        for output, ranks in group_ranks(outputs).items():
            paragraphs += [f"Output of {name_ranks(ranks)}:\n{output}"] * bool(output)
        return StartError("\n\n".join(paragraphs + self.collection_errors()))

    def ids_by_rank(self) -> dict[int, dict[str, str]]:
        """Each rank's own id for each of its tests, by the id that is reported."""
        return {
            rank: {
                test.case.nodeid: collected.cases[test.indices[rank]].nodeid
                for test in self.tests
                if rank in test.indices
            }
            for rank, collected in self.collected.items()
        }

    def collection_errors(self) -> list[str]:
        return _label({rank: _errors(collected) for rank, collected in self.collected.items()})

    def clean_up(self, command: m.CleanUp, timeout: float) -> tuple[str, list[str]]:
        """Return what went wrong, and the messages that were dropped."""
        everyone = list(range(self.connections.size))
        dropped: list[str] = []
        while True:
            self.connections.send(everyone, command)
            answers = self._await(m.CleanedUp, everyone, {}, time.monotonic() + timeout)
            problems = _label({rank: answer.error for rank, answer in answers.items()})
            if late := [rank for rank in everyone if rank not in answers]:
                problems += self._explain_loss(self.connections.deaths, late, timeout)
            found = [f"{text} to rank {r}" for r in sorted(answers) for text in answers[r].dropped]
            dropped += found
            # A sender may hold more, which it had no room to deliver.
            if problems or not found:
                return "\n\n".join(problems), dropped
            command = m.CleanUp()

    def _await(
        self, kind: type[_Answer], ranks: list[int], answers: dict[int, _Answer], deadline: float
    ) -> dict[int, _Answer]:
        """Fixtures that are torn down meanwhile may still gather."""
        exchange, timeout = self.scheduler.exchange, deadline - time.monotonic()
        while any(rank not in answers for rank in ranks):
            exchange.answer_between_tests(answers.keys())
            match self.connections.next_event(deadline):
                case None | (_, m.Died()):
                    break
                case (_, Debugged()):
                    self.connections.serve_prompt()
                    deadline = time.monotonic() + timeout
                case (rank, m.Gather() as gather):
                    exchange.waiting[rank] = gather
                case (rank, m.Quit(status=None) as message):
                    raise QuitError(rank, message)
                case (rank, answer) if isinstance(answer, kind):
                    answers[rank] = answer
        return answers

    def _explain_loss(
        self, deaths: dict[int, m.Died], late: list[int], timeout: float
    ) -> list[str]:
        timed_out = f"timed out after {timeout:g} s on {name_ranks(late)}"
        headline = describe_deaths(deaths) if deaths else timed_out
        return explain(
            GroupLoss(LossKind.CRASH, headline, self.connections.inspect({*deaths, *late}))
        )

    def finish(self, timeout: float) -> str:
        """End the ranks' sessions, and return what went wrong in doing so."""
        ranks = self.connections.alive
        self.connections.send(ranks, m.Finish())
        deadline = time.monotonic() + timeout
        session_ends = self._await(
            m.SessionEnded, ranks, dict(self.connections.session_ends), deadline
        )
        for ended in session_ends.values():
            coverage_data.merge(ended.coverage)
        problems = _label({rank: ended.error for rank, ended in session_ends.items()})
        self.orderly = session_ends.keys() >= set(ranks)
        if self.orderly and self.processes is not None:
            self.connections.send(ranks, m.Exit(0, orderly=True))
            # Once one rank has crashed, the others may wait for it in MPI_Finalize.
            while self.connections.alive and (event := self.connections.next_event(deadline)):
                if isinstance(event[1], m.Died) and event[1].status != 0:
                    break
        deaths = {
            r: d
            for r, d in self.connections.unplanned_deaths.items()
            if d.status != 0 or r not in session_ends
        }
        exits = self.orderly and self.processes is not None
        late = [rank for rank in self.connections.alive if exits or rank not in session_ends]
        if deaths or late:
            problems += self._explain_loss(deaths, late, timeout)
        return "\n\n".join(["the ranks did not exit cleanly", *problems]) if problems else ""

    def chosen_status(self, *, needs_tests: bool) -> tuple[int, str] | None:
        """The failing exit status that a rank's session ended with, which no test accounts for."""
        session_ends = self.connections.session_ends
        for status, ranks in group_ranks(
            {rank: end.status for rank, end in session_ends.items()}
        ).items():
            if status:
                # The last line is the rank's own count of its tests.
                said = {
                    r: session_ends[r].output.strip().rpartition("\n")[0].strip() for r in ranks
                }
                headline = f"the session of {name_ranks(ranks)} ended with exit status {status}"
                return status, "\n\n".join([headline, *_label(said)])
        unchanged = [
            rank for rank, end in session_ends.items() if end.failed and end.status is None
        ]
        idle = [rank for rank in unchanged if not self.collected[rank].cases]
        if needs_tests and self.tests and idle:
            return 5, f"{name_ranks(idle)} collected no tests, which is pytest's exit status 5"
        return None

    @property
    def is_status_cleared(self) -> bool:
        """Whether the suite's hooks changed the status to 0 on each rank where it was another."""
        failed = [end for end in self.connections.session_ends.values() if end.failed]
        return self.orderly and bool(failed) and all(end.status == 0 for end in failed)

    def interrupt(self, timeout: float) -> None:
        """Let fixtures clean up after Ctrl-C, as in one process. A second one ends the wait."""
        if self.processes is not None:  # A launcher forwards the signal itself.
            self.connections.send_to_supervisors(self.connections.alive, m.Signal(signal.SIGINT))
        deadline = time.monotonic() + timeout
        late = set(self.connections.alive) - self.connections.session_ends.keys()
        with contextlib.suppress(KeyboardInterrupt):
            self.connections.send(late, m.Finish())
            self.connections.console = None  # A prompt would be waited on for good.
            while late and (event := self.connections.next_event(deadline)):
                if isinstance(event[1], m.SessionEnded | m.Died):
                    late.discard(event[0])

    def kill(self) -> None:
        """Kill what is left of a group that the plugin started."""
        if self.processes is not None:
            self.connections.close()
            self.processes.end()


def _errors(collected: m.Collected) -> str:
    return "\n".join(text for text in (collected.error, *collected.failures) if text)


def _label(texts: dict[int, str] | dict[int, str | None]) -> list[str]:
    return [f"[{name_ranks(ranks)}]\n{text}" for text, ranks in group_ranks(texts).items() if text]
