"""Deciding whether the ranks' `SyncBatchNorm` objects are replicas of one layer.

A layer has no name. Counting layers as they are built fails if one rank has built more, and
counting them as they first run cannot tell two heads apart. So the ranks refuse two objects only
on evidence that one of them has a better counterpart among the other rank's live layers: by an
earlier match, by the call stack that built it, by its path in a model, or by its position among
layers that are otherwise alike. Once matched, replicas share a number, and only that is compared.
"""

from __future__ import annotations

import gc
import hashlib
import inspect
import itertools
import operator
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from _hvdbase.ranks import who_gave_what
from hvdlib._core.objects import exchange
from hvdlib._core.process_set import ProcessSet
from hvdlib._errors import MismatchError
from hvdlib.torch._broadcast.contents import digest
from hvdlib.torch._internals import COMPILED_CHILD, children_of

Path = tuple[str, ...]

_LIBRARIES = ("hvdlib", "torch", "copy", "copyreg", "pickle")
# A layer in shared submodules could have exponentially many.
_MOST_PATHS = 16


@dataclass
class _Record:
    stack: int  # a hash of the call stack that built, copied or loaded the layer
    line: str  # the program's innermost line in that
    paths: list[Path] | None = None  # None until they are needed
    match: int = 0  # the number that it shares with its replicas; 0 until they have run together
    outlived_collection: bool = False


@dataclass
class _View:
    """A rank's live layers that could be mistaken for each other, oldest first."""

    layers: list[_Record]
    index: int  # of the one that runs
    state: str = ""  # a digest of that one's weights and statistics

    @property
    def running(self) -> _Record:
        return self.layers[self.index]


# Kept outside the layers, so that copies and pickles do not inherit it.
_records: weakref.WeakKeyDictionary[nn.Module, _Record] = weakref.WeakKeyDictionary()
_stacks_with_paths: set[int] = set()


def register(layer: nn.Module) -> None:
    frame, lines, own = inspect.currentframe(), [], ""
    while frame is not None:
        lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        if not own and str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            own = lines[-1]
        frame = frame.f_back
    _records[layer] = _Record(_hash(lines), own)


def key(layer: nn.Module) -> int:
    """Layers with equal keys are replicas. If the keys differ, `verify` decides."""
    if layer not in _records:  # The program has assigned its __class__.
        register(layer)
    record = _records[layer]
    if record.match:
        return record.match
    view = _view(layer)
    index, count = _position(view, [other for other in view.layers if other.stack == record.stack])
    # A loop may build them in another order on each rank. Copies made at every step pay only once.
    if count > 1 and record.stack not in _stacks_with_paths:
        _find_paths(collect=False)
    return _hash((record.stack, index, count, record.paths if count > 1 else None))


def note_match(layer: nn.Module, number: int, anew: bool) -> None:
    if anew or not _records[layer].match:
        _records[layer].match = number


def verify(layer: nn.Module, process_set: ProcessSet) -> None:
    """Raises on all members if they run different layers."""
    state = digest([*layer.parameters(), *layer.buffers()])
    # Finding paths takes a pass over the heap, so old ones serve unless they lead to an error.
    for may_be_old in (True, False):
        if not may_be_old or not _records[layer].outlived_collection:
            _find_paths(collect=True)
        views = exchange(replace(_view(layer), state=state), "SyncBatchNorm", process_set)
        distinct = {repr(view): view for view in views.values()}.values()
        if not any(_differ(*pair) for pair in itertools.combinations(distinct, 2)):
            return
    sides = who_gave_what({rank: _describe(view) for rank, view in views.items()})
    raise MismatchError(
        f"ranks run different SyncBatchNorm layers at the same time{sides}\nIn training, every "
        "rank must run each layer, in the same order, if need be on an empty batch. A layer that "
        "only some ranks use needs a process_set of those ranks, or plain BatchNorm.",
        views,
    )


def _differ(a: _View, b: _View) -> bool:
    if a.running.match and a.running.match == b.running.match:
        return False
    sides = [(a, b.running), (b, a.running)]
    has_match = [any(r.match == p.match != 0 for r in v.layers) for v, p in sides]
    # A rank may have replaced its layer with an exact copy, and still hold the old one.
    if all(has_match) or (any(has_match) and a.state != b.state):
        return True
    same_stack = a.running.stack == b.running.stack
    # Both ways, since a rank may run a loaded copy of the very layer that the other runs.
    if not same_stack and all(any(r.stack == p.stack for r in v.layers) for v, p in sides):
        return True
    positions = []
    for view, peer in sides:
        own = view.running
        candidates = [r for r in view.layers if r.stack == own.stack or not same_stack]
        likeness = _likeness(own, peer)
        if any(_likeness(other, peer) > likeness for other in candidates):
            return True
        alike = [r for r in candidates if r.stack == own.stack and _likeness(r, peer) == likeness]
        positions.append(_position(view, alike))
    (index, count), (other_index, other_count) = positions
    return count == other_count and index != other_index


def _likeness(first: _Record, second: _Record) -> int:
    """In how many last names their paths agree. One rank may have put its model in a wrapper."""
    pairs = itertools.product(first.paths or [()], second.paths or [()])
    matches = (map(operator.eq, reversed(a), reversed(b)) for a, b in pairs)
    return max(sum(itertools.takewhile(bool, names)) for names in matches)


def _position(view: _View, among: list[_Record]) -> tuple[int, int]:
    return next(i for i, record in enumerate(among) if record is view.running), len(among)


def _view(layer: nn.Module) -> _View:
    def kind(of: nn.Module) -> list[object]:
        return [vars(of).get(name) for name in ("num_features", "process_set")]

    alike = [(other, r) for other, r in list(_records.items()) if kind(other) == kind(layer)]
    return _View([record for _, record in alike], [other for other, _ in alike].index(layer))


def _find_paths(collect: bool) -> None:
    """Finds the layers' paths, from the heap, since no module knows its parent."""
    if collect:  # Layers that are garbage would be taken for candidates.
        gc.collect()
    parents: dict[int, list[tuple[nn.Module, str]]] = {}
    for found in gc.get_objects():
        if issubclass(type(found), nn.Module):
            for name, child in children_of(found).items():
                parents.setdefault(id(child), []).append((found, name))

    def paths(module: nn.Module, below: tuple[int, ...]) -> Iterator[Path]:
        above = [(p, name) for p, name in parents.get(id(module), ()) if id(p) not in below]
        if not above:
            yield ()
        for parent, name in above:
            step = () if name == COMPILED_CHILD else (name,)
            yield from (path + step for path in paths(parent, (*below, id(module))))

    for layer, record in list(_records.items()):
        record.paths = sorted(itertools.islice(paths(layer, ()), _MOST_PATHS))
        record.outlived_collection |= collect
        _stacks_with_paths.add(record.stack)


def _describe(view: _View) -> str:
    layer = view.running
    index, count = _position(view, [record for record in view.layers if record.line == layer.line])
    path = ".".join(layer.paths[0]) if layer.paths else ""
    which = f"number {index + 1} of the {count}" if count > 1 else "the one"
    return f"{path and repr(path) + ', '}{which} made at {layer.line}"


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6], "little")
