"""What a function is certain to run after a given position, unless it fails with an error."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from hvdlib._core.call_stacks.bytecode import QUIT, RETURN, Block

Edges = Callable[[int], Iterable[int]]

# Besides the blocks: the start of an analysis, a loop's next iteration, and where both end.
_START, _NEXT_ITERATION, _END = -3, -4, -5


@dataclass(frozen=True)
class Span:
    """Positions that come next. `avoidable`: they can also be reached without the current one."""

    first: int
    last: int
    avoidable: bool


@dataclass(frozen=True)
class Outlook:
    ahead: list[Span]
    returns: bool  # to its caller, for certain
    repeats: bool  # the position is in a loop, or primes one
    certain: bool  # every call of the function in this job comes here


@dataclass(frozen=True)
class _Level:
    """One iteration of a loop, or the whole function."""

    head: int
    blocks: set[int]
    is_loop: bool


class Flow:
    def __init__(self, blocks: dict[int, Block]) -> None:
        self._blocks = blocks
        self._entry = min(blocks)
        self._edges = {first: list(block.successors) for first, block in blocks.items()}
        self._edges |= {RETURN: [], QUIT: []}
        self._predecessors: dict[int, list[int]] = defaultdict(list)
        for first, successors in self._edges.items():
            for successor in successors:
                self._predecessors[successor].append(first)
        self._loops = self._find_loops()
        self._remove_failures()

    def outlook(self, block: int, position: int) -> Outlook:
        loops = [loop for loop in self._loops if block in loop.blocks]
        whole = _Level(self._entry, set(self._blocks), is_loop=False)
        ahead = [Span(position + 1, self._blocks[block].last, avoidable=False)]
        for level in (*loops, whole):
            ahead += self._ahead_in(level, block, position)
        ends = _reachable([block], self._edges.__getitem__)
        return Outlook(
            ahead,
            returns=RETURN in ends and QUIT not in ends,
            repeats=bool(loops) or self._primes_a_loop(self._blocks[block]),
            certain=block in _must_pass(self._entry, _END, self._guarded(whole, block)),
        )

    def _guarded(self, whole: _Level, block: int) -> Edges:
        """A guard that has let one call through to `block` lets all."""
        edges, leading = self._within(whole), _reachable([block], self._predecessors.__getitem__)

        def through(first: int) -> Iterable[int]:
            is_guard = first != block and first in leading and self._blocks[first].guards
            return [each for each in edges(first) if each in leading or not is_guard]

        return through

    def _primes_a_loop(self, block: Block) -> bool:
        """As in `active = allreduce(0)` before `while active: active = allreduce(0)`."""
        return any(
            block.tests in self._blocks[each].stores
            for loop in self._loops
            if loop.head in block.successors and block.first not in loop.blocks
            for each in loop.blocks
            if not self._blocks[loop.head].iterates
        )

    def _ahead_in(self, level: _Level, block: int, position: int) -> Iterator[Span]:
        edges = self._within(level)
        without = _reachable([level.head], lambda each: () if each == block else edges(each))
        later = _must_pass(block, _END, edges)[1:]
        for each in self._calling_once(level, later):
            yield Span(each.first, each.last, avoidable=each.first in without)
        if _NEXT_ITERATION in later:
            for each in self._calling_once(level, self._before_in_every_iteration(level, block)):
                last = position - 1 if each.first == block else each.last
                yield Span(each.first, last, avoidable=_NEXT_ITERATION in without)

    def _calling_once(self, level: _Level, firsts: list[int]) -> Iterator[Block]:
        """Ranks may take turns with an inner loop, as in `while allreduce(0): pass`."""
        inner = [loop for loop in self._loops if len(loop.blocks) < len(level.blocks)]
        for first in firsts:
            block = self._blocks.get(first)
            is_looped = any(first in loop.blocks for loop in inner)
            if block and block.calls and not is_looped and not self._primes_a_loop(block):
                yield block

    def _before_in_every_iteration(self, loop: _Level, block: int) -> list[int]:
        """A peer that is there shows that a `for` loop has another iteration."""
        edges = self._within(loop)

        def going_on(each: int) -> Iterable[int]:
            exhausts = each == loop.head and self._blocks[each].iterates
            return self._blocks[each].successors[:1] if exhausts else edges(each)

        # A handler may lead to a call that stands in for the one which the exception prevented.
        starts = [loop.head, *(each for each in loop.blocks if not self._predecessors[each])]
        before = _must_pass(_START, block, lambda each: starts if each == _START else edges(each))
        always = set(_must_pass(loop.head, _END, going_on))
        return [each for each in (*before, block) if each in always] if loop.head in before else []

    def _within(self, level: _Level) -> Edges:
        def edges(first: int) -> Iterator[int]:
            if first == _NEXT_ITERATION:
                yield _END
            for successor in self._edges.get(first, ()):
                if level.is_loop and successor == level.head:
                    yield _NEXT_ITERATION
                else:
                    yield successor if successor in level.blocks else _END

        return edges

    def _find_loops(self) -> list[_Level]:
        """Innermost first. An edge to a block on the current path closes a loop."""
        latches = defaultdict(list)
        seen, path = {self._entry}, {self._entry: iter(self._edges[self._entry])}
        while path:
            first = next(reversed(path))
            if (successor := next(path[first], None)) is None:
                path.popitem()
            elif successor in path:
                latches[successor].append(first)
            elif successor not in seen:
                seen.add(successor)
                path[successor] = iter(self._edges[successor])
        loops = [_Level(head, self._body(head, ends), True) for head, ends in latches.items()]
        return sorted(loops, key=lambda loop: len(loop.blocks))

    def _body(self, head: int, latches: list[int]) -> set[int]:
        return {head} | _reachable(latches, lambda b: () if b == head else self._predecessors[b])

    def _remove_failures(self) -> None:
        ending = _reachable([RETURN, QUIT], self._predecessors.__getitem__)
        # Only an exception ends these, and not as a failure.
        endless = [loop.head for loop in self._loops if loop.head not in ending]
        ending |= _reachable(endless, self._predecessors.__getitem__)
        for first, successors in self._edges.items():
            self._edges[first] = [each for each in successors if each in ending]
        for head in endless:
            self._edges[head].append(QUIT)


def _reachable(starts: Iterable[int], edges: Edges) -> set[int]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        fresh = set(edges(pending.pop())) - seen
        seen |= fresh
        pending += fresh
    return seen


def _must_pass(start: int, end: int, edges: Edges) -> list[int]:
    """The nodes before `end` that lie on every path to it, in order; none if there is no path.

    They are those of any one path that no detour from an earlier node goes around.
    """
    path = _shortest_path(start, end, edges)
    places = {node: place for place, node in enumerate(path)}
    seen, farthest, passed = set(path), 0, []
    for place, node in enumerate(path[:-1]):
        if farthest <= place:
            passed.append(node)
        pending = [node]
        while pending:
            for successor in edges(pending.pop()):
                farthest = max(farthest, places.get(successor, 0))
                if successor not in seen:
                    seen.add(successor)
                    pending.append(successor)
    return passed


def _shortest_path(start: int, end: int, edges: Edges) -> list[int]:
    came_from, pending = {start: start}, deque([start])
    while pending and end not in came_from:
        node = pending.popleft()
        for successor in edges(node):
            if successor not in came_from:
                came_from[successor] = node
                pending.append(successor)
    path = [end] if end in came_from else []
    while path and path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]
