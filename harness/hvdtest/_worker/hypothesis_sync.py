"""Running hypothesis in lockstep on all ranks.

Engines with equal seeds drift apart: they consult clocks, a database and the modules imported so
far. So only rank 0, the *leader*, runs an engine. The *followers* replay its choices through their
own strategies, which works for any value, picklable or not, and for draws made inside the test.
After each example the ranks exchange how it ended, and the leader fails it if any rank did.

This needs `execute_once` and `run_engine` of hypothesis's private test runner, and `_draw` of its
test data.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

import pytest

from _hvdbase.ranks import name_ranks
from hvdtest._errors import PeerStoppedError, is_secondary
from hvdtest._shared.messages import Outcome, Purpose, Result
from hvdtest._worker import hvdlib_state, serialization
from hvdtest._worker.rank_world import RankWorld

__tracebackhide__ = True


class _Ending(StrEnum):
    """The first of these ways in which any rank ends an example is the way that all of them do."""

    FAILED = auto()
    SKIPPED = auto()
    REJECTED = auto()
    SECONDARY = auto()
    PASSED = auto()


@dataclass(frozen=True)
class _Start:
    """The leader's choices for the arguments of the next example."""

    choices: list[Any]
    is_final: bool


@dataclass(frozen=True)
class _End:
    """How an example ended on one rank. It is `needs_restart` if hvdlib needs a restart."""

    kind: _Ending
    text: str
    needs_restart: bool


@contextlib.contextmanager
def in_lockstep(item: pytest.Item, world: RankWorld) -> Iterator[None]:
    if world.size == 1 or "hypothesis" not in sys.modules:
        yield
        return
    from hypothesis import core

    runner = getattr(core, "StateForActualGivenExecution", None)
    with pytest.MonkeyPatch.context() as patch:
        if all(hasattr(runner, name) for name in ("execute_once", "run_engine")):
            lockstep = _Lockstep(item, world, runner)
            patch.setattr(runner, "execute_once", lambda *a, **k: lockstep.execute(*a, **k))
            patch.setattr(runner, "run_engine", functools.partialmethod(_run_engine, lockstep))
        elif getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
            version = sys.modules["hypothesis"].__version__
            message = f"hvdtest cannot keep hypothesis {version} in step across ranks"
            patch.setattr(item, "runtest", lambda: pytest.fail(message, pytrace=False))
        yield


def _run_engine(state: Any, lockstep: _Lockstep) -> None:
    lockstep.search(state)


class _Lockstep:
    def __init__(self, item: pytest.Item, world: RankWorld, runner: Any) -> None:
        self._item = item
        self._world = world
        self._execute_once = runner.execute_once
        self._run_engine = runner.run_engine
        self._searching = False

    @functools.cached_property
    def _is_agreed(self) -> bool:
        """Unless all ranks take part, each runs an engine of its own."""
        try:
            self._world.exchange(Purpose.AGREE, None)
        except PeerStoppedError:
            return False
        return True

    def search(self, state: Any) -> None:
        if not self._is_agreed:
            self._run_engine(state)
            return
        _adapt_settings(state)
        if self._world.rank > 0:
            self._follow(state)
            return
        self._searching = True
        try:
            self._run_engine(state)
        finally:
            self._searching = False
            with contextlib.suppress(PeerStoppedError):
                self._share(None)

    def execute(self, state: Any, data: Any, **options: Any) -> Any:
        """Replaces `execute_once`, on the leader and for explicit examples on every rank."""
        if not self._is_agreed:
            return self._execute_once(state, data, **options)
        run = functools.partial(self._run, state, data, **options)
        if not self._searching:
            _adapt_settings(state)
            return self._example(run, lambda: True)
        sender = _ChoiceSender(data, self._share)
        test = state.test

        @functools.wraps(test)
        def announce(*args: Any, **kwargs: Any) -> Any:
            state.hvdtest_begin()
            return test(*args, **kwargs)

        # The runner caches a proxy that looks `test` up on every call.
        state.hvdtest_begin = lambda: sender.begin(options.get("is_final", False))
        state.test = announce
        try:
            return self._example(run, lambda: sender.begun)
        finally:
            state.test = test

    def _run(self, state: Any, data: Any, **options: Any) -> Any:
        """Run an example here. Tracebacks start at the test, as they do in one process."""
        try:
            return self._execute_once(state, data, **options)
        except BaseException as error:
            code = getattr(inspect.unwrap(state.test), "__code__", None)
            entry = error.__traceback__
            while entry is not None and entry.tb_frame.f_code is not code:
                entry = entry.tb_next
            error.__traceback__ = entry or error.__traceback__
            raise

    def _follow(self, state: Any) -> None:
        from hypothesis.internal.conjecture.data import ConjectureData
        from hypothesis.reporting import with_reporter

        state.ever_executed = True
        failure: BaseException | None = None
        while (start := self._share(None)) is not None:
            data = ConjectureData(random=None)
            _replay(data, deque(start.choices), lambda: self._share(None))
            options = {"is_final": start.is_final, "print_test_case": start.is_final}
            notes: list[object] = []
            run = functools.partial(self._run, state, data, **options)
            with with_reporter(notes.append):
                error, _ = self._attempt(run, lambda: True)
            if start.is_final and error is not None and _kind(error) == _Ending.FAILED:
                error.__dict__.setdefault("__notes__", []).extend(map(str, notes))
                failure = error
        if failure is not None:
            raise failure

    def _share(self, value: object) -> Any:
        """Return the leader's `value`."""
        return self._world.exchange(Purpose.DRAW, value)[0][0]

    def _example(self, run: Callable[[], Any], is_shared: Callable[[], bool]) -> Any:
        """Run an example, and end it the way the ranks together decide."""
        from hypothesis.errors import UnsatisfiedAssumption

        returned = []
        error, ends = self._attempt(lambda: returned.append(run()), is_shared)
        kinds = {end.kind for end in ends.values()}
        kind = next((kind for kind in _Ending if kind in kinds), None)
        if error is not None and kind in (None, _kind(error)):
            raise error
        if kind == _Ending.PASSED:
            return returned[0]
        ranks = [rank for rank, end in ends.items() if end.kind == kind]
        if kind == _Ending.REJECTED:
            raise UnsatisfiedAssumption(f"rejected on {name_ranks(ranks)}")
        if kind == _Ending.SKIPPED:
            pytest.skip(ends[ranks[0]].text)
        raise PeerStoppedError(f"failed on {name_ranks(ranks)}:\n{ends[ranks[0]].text}")

    def _attempt(
        self, run: Callable[[], Any], is_shared: Callable[[], bool]
    ) -> tuple[BaseException | None, dict[int, _End]]:
        was_initialized = hvdlib_state.is_initialized()
        error = None
        try:
            run()
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as raised:
            error = raised
        if not is_shared():  # The leader dropped the example while drawing its arguments.
            return error, {}
        kind = _Ending.PASSED if error is None else _kind(error)
        text = (
            _describe(error)
            if error is not None and kind in (_Ending.FAILED, _Ending.SECONDARY)
            else ""
        )
        needs_restart = hvdlib_state.is_broken() or bool(
            error and hvdlib_state.pending_operations()
        )
        end = _End(kind, text or str(error or ""), needs_restart)
        values, aborted = self._world.exchange(Purpose.EXAMPLE, end, self._provisional_result(end))
        ends = {rank: value for rank, value in enumerate(values) if value is not None}
        stopped = any(end.kind != _Ending.PASSED for end in ends.values())
        if stopped and (aborted or any(end.needs_restart for end in ends.values())):
            hvdlib_state.abort("an example stopped early")
            hvdlib_state.reset(restart=was_initialized)
        return error, ends

    def _provisional_result(self, end: _End) -> Result:
        """What the controller shows if the other ranks never reach the end of this example."""
        if end.kind == _Ending.PASSED:
            return Result()
        text = (
            end.text
            if end.kind in (_Ending.FAILED, _Ending.SECONDARY)
            else f"{end.kind} an example"
        )
        item = self._item
        report = pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")
        data = serialization.serialize(item.config, report)
        return Result(Outcome.FAILED if end.kind == _Ending.FAILED else Outcome.SECONDARY, data)


class _ChoiceSender:
    """Passes the leader's choices on: those for the arguments at once, later ones draw by draw."""

    def __init__(self, data: Any, share: Callable[[object], Any]) -> None:
        self.begun = False
        self._share = share
        self._unsent: list[Any] = []
        self._depth = 0
        choose = data._draw

        def record(*args: Any, **options: Any) -> Any:
            value = choose(*args, **options)
            if options["observe"]:  # The others are the random generator's own business.
                self._unsent.append(value)
            return value

        data._draw = self._batching(record)
        data.draw = self._batching(data.draw)

    def begin(self, is_final: bool) -> None:
        self.begun = True
        self._share(_Start(self._take(), is_final))

    def _take(self) -> list[Any]:
        taken, self._unsent = self._unsent, []
        return taken

    def _batching(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        def batch(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                value = draw(*args, **kwargs)
            finally:
                self._depth -= 1
            if self.begun and self._depth == 0 and self._unsent:
                self._share(self._take())
            return value

        return batch


def _replay(data: Any, choices: deque[Any], fetch: Callable[[], list[Any]]) -> None:
    choose = data._draw

    def forced(kind: str, constraints: Any, **options: Any) -> Any:
        if not choices:
            choices.extend(fetch())
        return choose(kind, constraints, **options | {"forced": choices.popleft()})

    data._draw = forced


def _adapt_settings(state: Any) -> None:
    """Deadlines would time the wait for other ranks, and explanations would trace only rank 0."""
    from hypothesis import Phase, settings

    phases = [phase for phase in state.settings.phases if phase is not Phase.explain]
    state.settings = settings(state.settings, deadline=None, phases=phases)


def _describe(error: BaseException) -> str:
    """Summaries show the first line."""
    headline = traceback.format_exception_only(error)[0].partition("\n")[0]
    return f"{headline}\n\n{''.join(traceback.format_exception(error))}"


def _kind(error: BaseException) -> _Ending:
    from hypothesis.errors import StopTest, UnsatisfiedAssumption

    if isinstance(error, UnsatisfiedAssumption | StopTest):
        return _Ending.REJECTED
    if isinstance(error, pytest.skip.Exception):
        return _Ending.SKIPPED
    if _passed_on_replay(error):
        return _Ending.PASSED
    return _Ending.SECONDARY if is_secondary(error) else _Ending.FAILED


def _passed_on_replay(error: BaseException) -> bool:
    """The leader's runner calls the final example flaky when it passes on rank 0."""
    from hypothesis.errors import Flaky

    return isinstance(error, Flaky) and "did not on a subsequent one" in str(error)
