"""All that the plugin knows about hvdlib, which it uses only once a test has imported it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from hvdtest._shared.messages import LibraryState


def _library() -> Any:
    """hvdlib if it is imported to the end: another thread may be halfway through."""
    module = sys.modules.get("hvdlib")
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return module if hasattr(module, "is_initialized") else None


def _harness_api() -> Any:
    from hvdlib._core import harness_api

    return harness_api


def is_initialized() -> bool:
    return (library := _library()) is not None and bool(library.is_initialized())


def pass_over(package_file: str) -> bool:
    """Have hvdlib's errors cite the callers of this package. False if it is not imported."""
    if _library() is not None:
        _harness_api().pass_over(package_file)
    return _library() is not None


def abort(reason: str) -> None:
    if _library() is not None:
        _harness_api().abort(reason)


def pending_operations() -> tuple[str, ...]:
    return tuple(_harness_api().pending_operations()) if is_initialized() else ()


def pending_among_all() -> set[str]:
    """With process sets it is not known whom an operation waits for."""
    return set() if _process_sets() else set(pending_operations())


def is_broken() -> bool:
    return is_initialized() and bool(_harness_api().is_broken())


@contextlib.contextmanager
def observed(callback: Callable[[str], None]) -> Iterator[None]:
    if _library() is None:
        yield
        return
    _harness_api().observe(callback)
    try:
        yield
    finally:
        _harness_api().observe(None)


def reset(*, restart: bool) -> None:
    """Collective. Discard the runtime with all it holds, and perhaps start a new one."""
    if not is_initialized():
        return
    if restart:
        _harness_api().restart()
    else:
        _library().shutdown()


def find_init(frame: FrameType | None) -> FrameType | None:
    """Return the call of `hvdlib.init` that `frame` is inside, if any."""
    code = getattr(getattr(_library(), "init", None), "__code__", None)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def join_and_abort() -> None:
    if (library := _library()) is None:
        return
    # An init that fails, say over different arguments, fails on all ranks and frees them too.
    with contextlib.suppress(Exception):
        if is_initialized():
            reset(restart=True)
        else:
            library.init()
    abort("the test had already stopped on this rank")


def _process_sets() -> list[list[int]]:
    return list(_harness_api().process_set_ranks()) if is_initialized() else []


class LeakTracker:
    """Tells what belongs to the running test from what imports and wider fixtures set up."""

    def __init__(self) -> None:
        self._persistent = False
        self._persistent_sets: list[list[int]] = []

    def note_collection(self) -> None:
        self._persistent = is_initialized()

    def note_test_start(self) -> None:
        self._persistent &= is_initialized()
        self._persistent_sets = _process_sets()

    def note_wide_fixture(self) -> None:
        self._persistent |= is_initialized()
        self._persistent_sets = _process_sets()

    def state(self) -> LibraryState:
        if not is_initialized():
            return LibraryState()
        return LibraryState(
            initialized=True,
            persistent=self._persistent,
            pending=bool(pending_operations()),
            dirty=is_broken() or bool(self.leaks()),
            has_persistent_sets=bool(self._persistent_sets),
        )

    def leaks(self) -> tuple[str, ...]:
        """A broken runtime has none: the test could not have cleaned it up."""
        if is_broken():
            return ()
        sets = [ranks for ranks in _process_sets() if ranks not in self._persistent_sets]
        return (
            *(f"pending operation {line}" for line in pending_operations()),
            *(f"process set {ranks}" for ranks in sets),
        )
