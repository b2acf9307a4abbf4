"""Making faulthandler's dumps read like tracebacks of the test."""

from __future__ import annotations

import linecache
import os
import re
from itertools import takewhile

_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.MULTILINE)
_PLUGIN = os.path.dirname(__file__) + os.sep
_PYTEST = tuple(f"{os.sep}{package}{os.sep}" for package in ("_pytest", "pluggy"))


def readable(dump: str) -> str:
    """Drop the test runner's frames, add source lines, and put the innermost call last."""
    threads = []
    # faulthandler lists the main thread last.
    for block in reversed(_THREAD.split(dump)[1:]):
        frames = [found.groups() for found in map(_FRAME.match, block.splitlines()) if found]
        if any(path.startswith(_PLUGIN) and name == "_listen" for path, _, name in frames):
            continue
        inner = takewhile(lambda frame: not any(part in frame[0] for part in _PYTEST), frames)
        shown = [frame for frame in inner if not _is_machinery(frame[0])] or frames[:3]
        if shown:
            threads.append("\n".join(_format(*frame) for frame in reversed(shown)))
    return "\n  Another thread:\n".join(threads)


def _is_machinery(path: str) -> bool:
    return path.startswith(_PLUGIN) or f"{os.sep}hypothesis{os.sep}" in path


def _format(path: str, line: str, name: str) -> str:
    place = f'  File "{path}", line {line}, in {name}'
    source = linecache.getline(path, int(line)).strip()
    return f"{place}\n    {source}" if source else place
