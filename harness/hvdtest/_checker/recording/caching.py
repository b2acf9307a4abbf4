"""Telling from a stack's code whether a call may be made once, and its result kept.

Ranks may rightly come to such a call in different tests. Saying yes in doubt only delays a finding.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_STORES = ("STORE_GLOBAL", "STORE_ATTR")
_LEAVING = ("RETURN", "JUMP_BACKWARD", "POP_JUMP_BACKWARD")
_CONTAINERS = (dict, list, set)
_ADDING = ("add", "append", "extend", "setdefault", "update")
_LONGEST_KEY = 6  # In instructions.


class Helper(NamedTuple):
    code: CodeType
    offset: int  # Of the call.
    is_bare: bool  # In its module, its name stands for the function and not for a wrapper.


def as_helper(frame: FrameType) -> Helper:
    code = frame.f_code
    return Helper(code, frame.f_lasti, _is_function(frame.f_globals.get(code.co_name), code))


def may_cache(frame: FrameType, helper: Helper | None) -> bool:
    """Whether this frame may, or else the `helper` that it has called."""
    code, names = frame.f_code, frame.f_globals
    if any(issubclass(type(names.get(name)), _CONTAINERS) for name in code.co_names):
        return True
    try:
        return _keeps_state(code) or (helper is not None and _may_skip(frame, helper))
    except (TypeError, ValueError):  # `dis` and the caches fail on some constants.
        return True


def _is_function(value: object, code: CodeType) -> bool:
    return type(value) is FunctionType and value.__code__ is code


def _may_skip(caller: FrameType, helper: Helper) -> bool:
    """`functools.cache` has no frame, so only a call of the bare function rules it out."""
    name, names = helper.code.co_name, caller.f_globals
    is_bare = _is_function(names[name], helper.code) if name in names else helper.is_bare
    is_direct = name in _COMPREHENSIONS or (is_bare and name in caller.f_code.co_names)
    return not is_direct or any(helper.offset in each for each in _skippable(helper.code))


@functools.lru_cache(64)
def _keeps_state(code: CodeType) -> bool:
    """In a global, an attribute, an outer variable, or a container that it was given."""
    given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
    steps = list(dis.get_instructions(code))
    for position, step in enumerate(steps, 1):
        if step.opname in _STORES or (step.opname == "STORE_DEREF" and step.argval in given):
            return True
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            following = steps[position : position + _LONGEST_KEY]
            is_stored_in = any(each.opname == "STORE_SUBSCR" for each in following)
            if not given.isdisjoint(names) and (is_stored_in or following[0].argval in _ADDING):
                return True
    return False


@functools.lru_cache(64)
def _skippable(code: CodeType) -> list[range]:
    """The offsets that a run of it may pass by, other than in a `for` loop of no rounds."""
    ranges, end = [], len(code.co_code)
    for step in dis.get_instructions(code):
        if step.opname == "PUSH_EXC_INFO":
            return [range(end)]
        if step.opname.startswith(_LEAVING):
            ranges.append(range(step.offset, end))
        elif "JUMP" in step.opname:
            ranges.append(range(step.offset, step.argval))
    return ranges
