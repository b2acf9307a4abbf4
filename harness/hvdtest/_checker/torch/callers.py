"""Who has called a method of a process group, and through which function of torch.distributed."""

from __future__ import annotations

import functools
import sys
from typing import NamedTuple

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.places import Place
from hvdtest._checker.torch import internals

C10D = sys.modules[internals.MODULE].__file__
# Frames between a function of torch.distributed and its caller.
_DECORATORS = ("torch.distributed.c10d_logger", "typing_extensions", "warnings")
_JOINING = ("torch.nn.parallel.distributed", "torch.distributed.algorithms.join")


class Caller(NamedTuple):
    function: str | None  # The outermost one.
    is_users: bool
    is_joining: bool  # It makes in Python the calls that other ranks make in C++.


@functools.lru_cache(1024)
def read_caller(place: Place) -> Caller:
    function = None
    for code, module, owner in place.levels:
        if code.co_filename == C10D:
            function = code.co_name
        elif module not in _DECORATORS:
            return Caller(function, owner is frames.USER, module in _JOINING)
    return Caller(function, False, False)
