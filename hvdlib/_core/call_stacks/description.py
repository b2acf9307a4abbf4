"""Describes the stack of an unnamed call for the engine, which compares it with the peers'.

Two ranks are in one function, and one is certain to come to the position where its peer is now.
That proves a skip if the position leads to a collective on both. Whether it does depends on the
peer's frames inside that function, which meet some of these *conditions*:

- `_FIXED`: each is called by a name that means the same on every rank, and comes to its call for
  certain and once. This includes having no such frames.
- `_CERTAIN`: the same, but a callee may be a method that differs between ranks.

The second counts only where the first rank's call is one that the program can bypass. Otherwise
`role.send(); role.receive()` would be refused, although each rank communicates in only one.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

from hvdlib import _native
from hvdlib._core.call_stacks.bytecode import Bytecode
from hvdlib._core.call_stacks.flow import Flow, Outlook
from hvdlib._settings import CheckMode

_FIXED, _CERTAIN = 1, 2
# A skip leads to one of the next calls, and the spans travel to every peer.
_MOST_SPANS = 128
# Methods that run although the call does not name them.
_IMPLIED = {"__call__", "__init__", "forward", "call"}


class Frame(NamedTuple):
    """The engine's CallFrame."""

    function: int
    position: int
    site: str
    conditions: list[int]
    ahead: list[tuple[int, int, int]]


class _Function:
    def __init__(self, code: CodeType, namespace: Mapping[str, object]) -> None:
        # No folder: hosts may keep the program in different ones.
        file = os.path.basename(code.co_filename)
        self.digest = _digest((file, code.co_firstlineno, code.co_code, code.co_names))
        self.code = code  # keeps its id from being reused
        self.bytecode = Bytecode(code, namespace)
        self._flow = Flow(self.bytecode.blocks)
        self.outlook = functools.cache(self._outlook)

    def _outlook(self, position: int) -> Outlook:
        return self._flow.outlook(self.bytecode.block_at(position), position)


@dataclass
class _Inside:
    """What holds for the frames between one frame and the collective."""

    fixed: bool = True
    certain: bool = True
    returns: bool = True


_functions: dict[int, _Function] = {}
# Each looks at the current stack, and says whether the program's frames prove nothing about it.
exemptions: list[Callable[[], bool]] = []


def use(mode: CheckMode) -> None:
    _native.set_stack_describer(ignore if mode is CheckMode.LENIENT else describe)


def describe(frames: list[FrameType]) -> tuple[int, list[Frame]]:
    """Takes the program's frames, innermost first. Gives a digest, and them outermost first."""
    if len(_functions) > 4096:  # programs can make new code without end
        _functions.clear()
    described: dict[int, Frame] = {}
    inside = _Inside()
    callee = None
    for frame in () if any(applies() for applies in exemptions) else frames:
        code = frame.f_code
        if not code.co_code:  # made up by a compiled extension
            continue
        function = _functions.get(id(code)) or _Function(code, frame.f_globals)
        _functions[id(code)] = function
        position = function.bytecode.position(frame.f_lasti)
        outlook = function.outlook(position)
        if callee is not None:
            _note_call(inside, function, position, callee)
        conditions = [_FIXED] * inside.fixed + [_CERTAIN] * inside.certain
        start = _start_of_proof(function.bytecode, position)
        ahead = [
            (_CERTAIN if span.avoidable else _FIXED, max(span.first, start), span.last)
            for span in (outlook.ahead[:_MOST_SPANS] if inside.returns else ())
            if max(span.first, start) <= span.last
        ]
        site = f"{code.co_filename}:{frame.f_lineno}"
        # In a recursion, only the innermost frames correspond for certain.
        described.setdefault(
            function.digest, Frame(function.digest, position, site, conditions, ahead)
        )
        inside.certain &= outlook.certain and not outlook.repeats and not _is_cached(frame)
        inside.fixed &= inside.certain
        inside.returns &= outlook.returns
        callee = code
    stack = [frame for frame in reversed(described.values()) if frame.conditions or frame.ahead]
    return _digest([frame._replace(site="") for frame in stack]), stack


def ignore(frames: list[FrameType]) -> tuple[int, list[Frame]]:
    """Stands in for `describe`, and proves nothing."""
    return describe([])


def _start_of_proof(bytecode: Bytecode, position: int) -> int:
    """Ranks that take turns wait at different barriers. That mixes no data, and may even out."""
    is_barrier = any(name == "barrier" for _, name in bytecode.names_at(position))
    return bytecode.last_line_calling("barrier") if is_barrier else 0


def _is_cached(frame: FrameType) -> bool:
    """`functools.cache` has no frame that would show its branch."""
    name, *attributes = getattr(frame.f_code, "co_qualname", frame.f_code.co_name).split(".")
    value = frame.f_globals.get(name)
    for attribute in attributes:
        value = inspect.getattr_static(value, attribute, None)
    return hasattr(type(value), "cache_info")


def _note_call(inside: _Inside, caller: _Function, position: int, callee: CodeType) -> None:
    """The call need not name `callee`: a signal handler, say, runs at any position."""
    names = caller.bytecode.names_at(position)
    owners = {owner for owner, name in names if name == callee.co_name}
    is_named = bool(owners or (names and callee.co_name in _IMPLIED))
    inside.certain &= is_named
    inside.fixed &= "" in owners or ("self" in owners and _share_class(caller.code, callee))


def _share_class(*codes: CodeType) -> bool:
    classes = {code.co_qualname.rpartition(".")[0] for code in codes}
    return len(classes) == 1 and "" not in classes


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest(), "little")
