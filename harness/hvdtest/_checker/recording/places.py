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
    """The inner part of a stack, and a node in the tree of those that have been seen."""

    def __init__(self) -> None:
        self.code: CodeType | None = None  # Of its outermost level.
        self.is_whole = False  # No further frame matters.
        self.recent: dict[int, Place] = {}  # Some of `outer` by offset alone, which is quicker.
        self.outer: dict[tuple[int, int], Place] = {}  # By the next frame's code and offset.
        self.levels: tuple[Level, ...] = ()
        self.sites: Sites = ()  # The innermost lines of the user's code.
        self.may_be_cached = False  # The program may make the call once, and keep its result.
        self.helper: caching.Helper | None = None  # The outermost level of the user's.

    def within(self, frame: FrameType) -> Place:
        place, owner = Place(), frames.owner(frame)
        place.code = code = frame.f_code
        place.levels = (*self.levels, Level(code, str(frame.f_globals.get("__name__")), owner))
        place.sites, place.helper = self.sites, self.helper
        place.is_whole, place.may_be_cached = owner is frames.RUNNER, self.may_be_cached
        if owner is frames.USER and len(self.sites) == _MOST_SITES:
            place.is_whole = place.may_be_cached = True
        elif owner is frames.USER:
            place.sites += ((code.co_filename, frame.f_lineno),)
            place.may_be_cached = self.may_be_cached or caching.may_cache(frame, self.helper)
            place.helper = caching.as_helper(frame)
        return place


_root = Place()
_count = 0


def locate(frame: FrameType | None) -> Place:
    """The stack from `frame` out to the test's runner, or just beyond its sites."""
    place = _root
    while frame is not None:
        try:
            outer = place.recent[frame.f_lasti]
        except KeyError:
            outer = _extend(place, frame)
        if outer.code is not frame.f_code:
            outer = _extend(place, frame)
        if outer.is_whole:
            return outer
        place, frame = outer, frame.f_back
    return place


def _extend(place: Place, frame: FrameType) -> Place:
    global _count, _root
    if (outer := place.outer.get(key := (id(frame.f_code), frame.f_lasti))) is None:
        outer = place.outer[key] = place.within(frame)
        _count += 1
        if _count > _MOST_PLACES:
            _count, _root = 0, Place()
    place.recent[frame.f_lasti] = outer
    return outer
