"""The controller's connections to one set of ranks."""

from __future__ import annotations

import contextlib
import os
import selectors
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO

from hvdtest._shared.channel import Connection, Handshake, Listener
from hvdtest._shared.messages import (
    Capturing,
    Died,
    Goodbye,
    Hello,
    Inspect,
    Opened,
    Pending,
    Quit,
    Stack,
)

# How often a wait looks up to call `Group.check`.
_TICK = 0.25
_INSPECTION_PATIENCE = 1.5
_OUTPUT_TAIL = 1 << 16


class StartError(Exception):
    """The ranks did not get as far as running tests."""


@dataclass
class Evidence:
    """What can be learnt about ranks that are not going to report."""

    stacks: dict[int, str] = field(default_factory=dict)
    pending: dict[int, tuple[str, ...]] = field(default_factory=dict)
    output: dict[int, dict[str, str]] = field(default_factory=dict)


class Group:
    """Single-threaded: the ranks' messages wait in their sockets until `next_event` is called."""

    def __init__(self, size: int, *, one_host: bool) -> None:
        self.size = size
        self.deaths: dict[int, Died] = {}  # In the order they were noticed.
        self.goodbyes: dict[int, Goodbye] = {}
        self.one_host = one_host
        self.check: Callable[[], None] = lambda: None  # May raise to end a wait.
        self._written_off: set[int] = set()
        self._was_stopped = False
        self._selector = selectors.DefaultSelector()
        self._workers: dict[int, Connection] = {}
        self._guardians: dict[int, Connection] = {}
        self._captures: dict[int, dict[str, IO[bytes]]] = {}
        self._events: deque[tuple[int, object]] = deque()

    @property
    def alive(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.deaths]

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    @property
    def unplanned_deaths(self) -> dict[int, Died]:
        return {rank: end for rank, end in self.deaths.items() if rank not in self._written_off}

    def admit(self, listener: Listener, patience: float, check: Callable[[], None]) -> None:
        """Accept both connections of every rank, then stop listening."""
        deadline = time.monotonic() + patience
        with selectors.DefaultSelector() as callers, contextlib.closing(listener):
            callers.register(listener, selectors.EVENT_READ, listener)
            try:
                while missing := self._missing():
                    check()
                    if time.monotonic() > deadline:
                        raise StartError(f"ranks {missing} did not connect in {patience:g} s")
                    for key, _ in callers.select(_TICK):
                        self._advance(callers, key.data)
            finally:
                for key in callers.get_map().values():
                    key.data.close()

    def _missing(self) -> list[int]:
        return [r for r in range(self.size) if r not in self._workers or r not in self._guardians]

    def _advance(
        self, callers: selectors.BaseSelector, caller: Listener | Handshake | Connection
    ) -> None:
        if isinstance(caller, Listener):
            with contextlib.suppress(OSError):
                handshake = caller.accept()
                callers.register(handshake, selectors.EVENT_READ, handshake)
            return
        try:
            if isinstance(caller, Handshake):
                if connection := caller.advance():
                    callers.modify(caller, selectors.EVENT_READ, connection)
            elif messages := caller.receive():
                callers.unregister(caller)
                self._seat(caller, messages)
        except (OSError, EOFError):
            callers.unregister(caller)
            caller.close()

    def _seat(self, connection: Connection, messages: list[object]) -> None:
        hello, *rest = messages
        assert isinstance(hello, Hello)
        seats = self._workers if hello.role == "worker" else self._guardians
        if hello.rank in seats or hello.rank >= self.size:
            connection.close()
            raise StartError(
                f"rank {hello.rank} is one too many for a job of {self.size}: "
                "the launcher did not number its processes as expected"
            )
        seats[hello.rank] = connection
        self._selector.register(connection, selectors.EVENT_READ, (connection, hello))
        for message in rest:
            self._file(hello.rank, message)

    def tell(self, ranks: Iterable[int], message: object) -> None:
        for rank in ranks:
            if rank in self._workers and rank not in self.deaths:
                self._workers[rank].send(message)

    def tell_guardians(self, ranks: Iterable[int], message: object) -> None:
        for rank in ranks:
            if rank in self._guardians:
                self._guardians[rank].send(message)

    def write_off(self, rank: int) -> None:
        """Count `rank` as dead from now on, and raise no event when it does die."""
        self.deaths[rank] = Died(None)
        self._written_off.add(rank)

    def next_event(self, deadline: float) -> tuple[int, object] | None:
        """Return the next (rank, message), or `None` once the monotonic `deadline` has passed."""
        while not self._events:
            left = deadline - time.monotonic()
            if not self._read_ready(max(0, min(left, _TICK))):
                if left <= 0:
                    return None
                self.check()
        return self._events.popleft()

    def raise_if_interrupted(self) -> None:
        """For an idle group, whose launcher may be told to stop while another runs a test."""
        self._read_ready(0)
        if self._was_stopped:
            self._was_stopped = False
            raise KeyboardInterrupt

    def _read_ready(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        # What a worker said before it died must come before the news of its death.
        for key, _ in sorted(ready, key=lambda pair: pair[0].data[1].role == "guardian"):
            self._read(*key.data)
        return bool(ready)

    def _read(self, connection: Connection, hello: Hello) -> None:
        try:
            messages = connection.receive()
        except EOFError:
            self._selector.unregister(connection)
            # A worker's end is announced by its guardian. Nobody announces a guardian's.
            messages = [Died(None)] if hello.role == "guardian" else []
        for message in messages:
            self._file(hello.rank, message)

    def _file(self, rank: int, message: object) -> None:
        self._was_stopped |= isinstance(message, Died | Quit) and message.status is None
        if isinstance(message, Goodbye):
            self.goodbyes[rank] = message
        if isinstance(message, Capturing):
            if self.one_host:
                with contextlib.suppress(OSError):
                    files = self._captures[rank] = {}
                    for name, path in message.paths.items():
                        files[name] = open(path, "rb")  # noqa: SIM115 - closed by `close`
            self.tell([rank], Opened())
        elif not isinstance(message, Died) or self.deaths.setdefault(rank, message) is message:
            self._events.append((rank, message))

    def inspect(self, ranks: Iterable[int]) -> Evidence:
        """Question ranks that are being given up. Whatever else they say stays to be read."""
        ranks = list(ranks)
        evidence = Evidence()
        others = []
        self.tell(ranks, Inspect())
        self.tell_guardians(ranks, Inspect())
        deadline = time.monotonic() + _INSPECTION_PATIENCE
        while set(ranks) - self.deaths.keys() - (evidence.stacks.keys() & evidence.pending.keys()):
            match self.next_event(deadline):
                case None:
                    break
                case (rank, Stack(text)):
                    evidence.stacks[rank] = text
                case (rank, Pending(operations)):
                    evidence.pending[rank] = operations
                case event:
                    others.append(event)
        self._events.extendleft(reversed(others))
        for rank in ranks:
            if rank in self.deaths:
                evidence.stacks[rank] = self.deaths[rank].stack
            files = self._captures.get(rank, {})
            evidence.output[rank] = {name: tail(file) for name, file in files.items()}
        return evidence

    def close(self) -> None:
        """Each guardian takes this as the order to kill what is left of its rank."""
        self._selector.close()
        for connection in (*self._workers.values(), *self._guardians.values()):
            connection.close()
        for files in self._captures.values():
            for file in files.values():
                file.close()


def tail(file: IO[bytes]) -> str:
    start = max(0, os.fstat(file.fileno()).st_size - _OUTPUT_TAIL)
    return os.pread(file.fileno(), _OUTPUT_TAIL, start).decode(errors="replace")
