"""Where in a program a call is made. Each stack is read once, and after that only recognised."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import NamedTuple

from hvdtest._checker.recording import caching, frames
from hvdtest._shared.calls import Sites

_MOST_SITES = 3
_MOST_PLACES = 10_000


class Level(NamedTuple):
    code: CodeType
    module: str
    owner: str


class Place:
    """The inner part of a stack, and a node in the tree of those that have been seen.

    `sites` are its innermost lines of the user's code.
    """

    __slots__ = ("code", "is_whole", "levels", "may_be_cached", "outer", "recent", "sites")

    def __init__(self, levels: tuple[Level, ...] = (), sites: Sites = ()) -> None:
        self.levels, self.sites = levels, sites[:_MOST_SITES]
        self.code = levels[-1].code if levels else None
        self.outer: dict[tuple[int, int], Place] = {}  # By the code and offset of the next frame.
        self.recent: dict[int, Place] = {}  # The same by offset alone, which is quicker.
        self.may_be_cached: bool | None = True if len(sites) > _MOST_SITES else None
        self.is_whole = len(sites) > _MOST_SITES or (
            bool(levels) and levels[-1].owner is frames.RUNNER
        )


_root = Place()
_count = 0


def locate(frame: FrameType | None) -> Place:
    """The stack from `frame` out to the test's runner, or far enough to have its sites."""
    place = _root
    while frame is not None:
        outer = place.recent.get(frame.f_lasti)
        place = outer if outer and outer.code is frame.f_code else _extend(place, frame)
        if place.is_whole:
            break
        frame = frame.f_back
    return place


def _extend(place: Place, frame: FrameType) -> Place:
    global _count, _root
    code, offset = frame.f_code, frame.f_lasti
    if (outer := place.outer.get((id(code), offset))) is None:
        level = Level(code, str(frame.f_globals.get("__name__")), frames.owner(frame))
        site = [(code.co_filename, frame.f_lineno)] if level.owner is frames.USER else []
        outer = place.outer[id(code), offset] = Place((*place.levels, level), (*place.sites, *site))
        _count += 1
        if _count > _MOST_PLACES:
            _count, _root = 0, Place()
    place.recent[offset] = outer
    return outer


def sites(frame: FrameType | None) -> Sites:
    return locate(frame).sites


def may_be_cached(place: Place, frame: FrameType | None) -> bool:
    """Whether the program may make this call only once. `place` is that of `frame`."""
    if place.may_be_cached is None:
        place.may_be_cached = caching.may_be_cached(frame)
    return place.may_be_cached
