"""Telling from a stack's code whether a call may be made once, and its result kept.

Ranks may rightly come to such a call in different tests. Saying yes in doubt only delays a finding.
"""

from __future__ import annotations

import dis
from itertools import pairwise
from types import FrameType, FunctionType

from hvdtest._checker.recording import frames

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


def may_be_cached(frame: FrameType | None) -> bool:
    stack = []
    while frame is not None and (owner := frames.owner(frame)) is not frames.RUNNER:
        stack += [frame] * (owner is frames.USER)
        frame = frame.f_back
    return any(map(_keeps_state, stack)) or any(
        _may_be_wrapped(helper, caller) or _may_skip_call(helper)
        for helper, caller in pairwise(stack)
    )


def _keeps_state(frame: FrameType) -> bool:
    code, names = frame.f_code, frame.f_globals
    stores = (each.opname in ("STORE_GLOBAL", "STORE_ATTR") for each in dis.get_instructions(code))
    return any(stores) or any(
        issubclass(type(names.get(name)), dict | list | set) for name in code.co_names
    )


def _may_be_wrapped(helper: FrameType, caller: FrameType) -> bool:
    """`functools.cache` has no frame, so only a call of a function by its own name rules it out."""
    if (name := helper.f_code.co_name) in _COMPREHENSIONS:
        return False
    function = helper.f_globals.get(name)
    is_plain = type(function) is FunctionType and function.__code__ is helper.f_code
    return not (is_plain and name in caller.f_code.co_names)


def _may_skip_call(frame: FrameType) -> bool:
    """Other than by a `for` loop of no rounds."""
    for each in dis.get_instructions(frame.f_code):
        if each.offset >= frame.f_lasti:
            break
        if each.opname.startswith(("RETURN", "JUMP_BACKWARD", "POP_JUMP_BACKWARD")):
            return True
        if "JUMP" in each.opname and each.argval > frame.f_lasti:
            return True
    return False
