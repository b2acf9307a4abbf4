"""Reading stacks: whose code makes a call, and whether a thread can go on by itself."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import thread as thread_pool
from types import FrameType
from typing import Final

USER: Final = "user"
OWN: Final = "own"  # hvdlib and hvdtest, whose calls are not the test's.
LIBRARY: Final = "library"  # What passes a user's call on.
RUNNER: Final = "runner"

_PLUGIN = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_WORLD = (f"{_PLUGIN}_world.py", f"{_PLUGIN}_worker/rank_world.py")
_PACKAGES = {"hvdlib": OWN, "_hvdbase": OWN, "mpi4py": LIBRARY, "torch": LIBRARY}
_PACKAGES |= {"contextlib": LIBRARY, "typing_extensions": LIBRARY, "warnings": LIBRARY}
_PACKAGES |= dict.fromkeys(("_pytest", "pluggy", "unittest", "hypothesis", "threading"), RUNNER)
_TESTS = re.compile(r"(^|\.)(test_|conftest)|_test$")
_DDP = ("torch.autograd", "torch.nn.parallel.distributed", "torch.distributed.utils")
_owners: dict[str, str] = {}


def owner(frame: FrameType | None) -> str:
    if frame is None:
        return RUNNER
    return _owners.get(frame.f_code.co_filename) or _find_owner(frame)


def _find_owner(frame: FrameType) -> str:
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if path.startswith(_PLUGIN):
        found = LIBRARY if path in _WORLD else OWN
    else:  # A folder of tests may be named after a package.
        found = USER if _TESTS.search(module) else _PACKAGES.get(module.partition(".")[0], USER)
    _owners[path] = found
    return found


def are_parked(*, but: Iterable[int]) -> bool:
    """Whether the other threads all sleep until one of these wakes them."""
    stacks = sys._current_frames()
    for thread in but:  # At once, since a frame that is held keeps the program's objects alive.
        stacks.pop(thread, None)
    return all(map(_is_parked, stacks.values()))


def _is_parked(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename == thread_pool.__file__:
        return code.co_name == "_worker"
    if code.co_filename != threading.__file__:
        return False
    if code.co_name not in ("wait", "join", "_wait_for_tstate_lock"):
        return False
    return frame.f_locals.get("timeout") in (None, -1) or _is_progress_bar(frame)


def is_in_ddp(thread: int) -> bool:
    """Whether it may be waiting for the collectives of DDP's C++ code."""
    return str(sys._current_frames()[thread].f_globals.get("__name__")).startswith(_DDP)


def _is_progress_bar(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != "tqdm._monitor":
        frame = frame.f_back
    return frame is not None
