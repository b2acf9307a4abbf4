"""Waiting inside a backend, where no error can be raised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import Waiting, always
from hvdtest._errors import is_secondary
from hvdtest._shared import calls as c

__tracebackhide__ = True

# A peer that leaves the test may destroy its group, before the controller can say what happened.
_WAIT_FOR_VERDICT = 2.0


def wait_for_peer(
    recorder: Recorder, call: c.Call, name: str, sites: c.Sites, wait: Callable[[], Any]
) -> Any:
    """The controller ends this wait by having the peer make the missing call."""
    waits = recorder.waits
    if call.op == c.UNBUFFERED and recorder.holds:
        with waits.waiting(name, sites, (call,)) as waiting:
            waits.poll(waiting, bool, None, asks=always)
    with waits.waiting(name, sites, (call,), is_native=True) as waiting:
        try:
            result = wait()
        except RuntimeError as error:
            await_verdict(recorder, waiting, error)
            raise
    if waiting.answer is not None:
        waiting.raise_if_interrupted()
    return result


def await_verdict(recorder: Recorder, waiting: Waiting, error: RuntimeError) -> None:
    if recorder.holds and is_secondary(error):
        recorder.waits.poll(waiting, bool, None, until=_WAIT_FOR_VERDICT)
