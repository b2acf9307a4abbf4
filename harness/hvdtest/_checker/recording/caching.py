"""Telling from a stack's code whether a call may be made once, and its result kept.

Ranks may rightly come to such a call in different tests. Saying yes in doubt only delays a finding.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_STORES = frozenset((dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_ATTR"]))
_LEAVING = ("RETURN", "JUMP_BACKWARD", "POP_JUMP_BACKWARD")
_CONTAINERS = (dict, list, set)


class Helper(NamedTuple):
    code: CodeType
    offset: int  # Of the call.
    is_bare: bool  # Its name stands for the function itself, and not for a wrapper.


def as_helper(frame: FrameType) -> Helper:
    function = frame.f_globals.get((code := frame.f_code).co_name)
    return Helper(code, frame.f_lasti, type(function) is FunctionType and function.__code__ is code)


def may_cache(frame: FrameType, helper: Helper | None) -> bool:
    """Whether this frame may, or else the `helper` that it has called."""
    code, names = frame.f_code, frame.f_globals
    if not _STORES.isdisjoint(code.co_code[::2]):
        return True
    if any(issubclass(type(names.get(name)), _CONTAINERS) for name in code.co_names):
        return True
    if helper is None:
        return False
    # `functools.cache` has no frame, so only a call of the bare function rules it out.
    name = helper.code.co_name
    is_direct = name in _COMPREHENSIONS or (helper.is_bare and name in code.co_names)
    return not is_direct or any(helper.offset in each for each in _skippable(helper.code))


@functools.lru_cache(64)
def _skippable(code: CodeType) -> list[range]:
    """The offsets that a run of it may pass by, other than in a `for` loop of no rounds."""
    ranges: list[range] = []
    for each in dis.get_instructions(code):
        if each.opname.startswith(_LEAVING):
            return [*ranges, range(each.offset, len(code.co_code))]
        if "JUMP" in each.opname:
            ranges.append(range(each.offset, each.argval))
    return ranges
