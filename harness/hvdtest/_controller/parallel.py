"""Running in parallel the tests that need none of a launcher's ranks (`--ranks-lanes`).

Each thread has a controller, and so groups, of its own. It takes a whole file at a time, so a
file's tests keep their order and share their fixtures.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait

import pytest

from hvdtest._controller.controller import Controller
from hvdtest._controller.scheduling.matching import RunAhead
from hvdtest._shared.case import Case

_POLL_INTERVAL = 0.25
# Limits even an endless grace period, since the launcher that would pass on Ctrl-C may be gone.
_LONGEST_CLEAN_UP = 30.0


def run_in_parallel(
    session: pytest.Session,
    count: int,
    cases: Sequence[Case],
    check: Callable[[], None],
) -> None:
    """`check` is called on this thread alone. What it or any thread raises interrupts all."""
    files: dict[str, list[Case]] = {}
    for case in cases:
        files.setdefault(case.path, []).append(case)
    queue, count = deque(files.values()), min(count, len(files))
    interrupted, abandoned = threading.Event(), threading.Event()
    # Trouble in ending a group stops the session, which must not cost another thread its tests.
    all_idle = threading.Barrier(count)

    def take() -> Iterator[Case]:
        with contextlib.suppress(IndexError):
            while True:
                yield from queue.popleft()

    def run_files() -> None:
        signal = interrupted

        def check_interrupted() -> None:
            """Like Ctrl-C: the first lets fixtures clean up, and the second ends that wait."""
            nonlocal signal
            if signal.is_set():
                signal = abandoned
                raise KeyboardInterrupt

        controller = Controller(session)
        controller.pool.check = check_interrupted
        controller.plan(cases, ahead=RunAhead.FILE)
        with controller.pool.closing():
            for case in take():
                check_interrupted()
                if session.shouldfail or session.shouldstop:
                    break
                controller.run(case, session.config.hook)
            all_idle.wait()

    with ThreadPoolExecutor(count, "hvdtest runner") as pool:
        running: set[Future[None]] = set()
        try:
            running.update(pool.submit(run_files) for _ in range(count))
            while running:
                ended, running = wait(running, _POLL_INTERVAL, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                check()
        finally:
            interrupted.set()
            all_idle.abort()
            try:
                wait(running, _LONGEST_CLEAN_UP)
            finally:
                abandoned.set()
