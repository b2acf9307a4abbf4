"""Pairing up tests that different processes have collected.

Ids, parameters and the very existence of a test may depend on the rank and on the job's size.
"""

from __future__ import annotations

import difflib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import zip_longest

from _hvdbase.ranks import group_ranks, name_ranks
from hvdtest._shared.case import Case


class RunAhead(Enum):
    """How far a rank may get ahead of the test that is being reported."""

    NONE = auto()
    FILE = auto()
    ALL = auto()


@dataclass(eq=False)
class Test:
    """A test in a group: `indices` has its position in the collection of each rank that has it."""

    case: Case
    indices: dict[int, int]
    following: dict[int, int] = field(default_factory=dict)  # Each rank's next test.
    successor: Test | None = None  # The group's next test, if a rank may start it early.
    precedes_others: bool = False  # Tests outside the group come before its successor.
    is_last: bool = False


def align(collections: Mapping[int, Sequence[Case]]) -> list[Test]:
    """Merge the ranks' lists, keeping each one's order: that is how they pair without hvdtest."""
    tests: list[Test] = []
    for new, ranks in group_ranks(
        {rank: _keys(cases) for rank, cases in collections.items()}
    ).items():
        cases = collections[ranks[0]]
        own = [Test(case, dict.fromkeys(ranks, index)) for index, case in enumerate(cases)]
        matcher = difflib.SequenceMatcher(None, _keys(t.case for t in tests), new, autojunk=False)
        merged = []
        for tag, start, end, own_start, own_end in matcher.get_opcodes():
            for first, second in zip_longest(tests[start:end], own[own_start:own_end]):
                if (
                    first
                    and second
                    and (tag == "equal" or _unnumbered(first) == _unnumbered(second))
                ):
                    first.indices |= second.indices
                    merged.append(first)
                else:
                    merged += filter(None, (first, second))
        tests = merged
    counts = Counter(test.case.nodeid for test in tests)
    for test in tests:
        if counts[test.case.nodeid] > 1 and len(test.indices) < len(collections):
            test.case = replace(test.case, nodeid=f"{test.case.nodeid}@{name_ranks(test.indices)}")
    return tests


def _keys(cases: Iterable[Case]) -> tuple[tuple[str, int], ...]:
    seen: Counter[str] = Counter()
    keys = []
    for case in cases:
        keys.append((case.function, seen[case.function]))
        seen[case.function] += 1
    return tuple(keys)


def _unnumbered(test: Test) -> str:
    """Its name, less the number of its rank."""
    name = test.case.function.partition("::")[2]
    return test.case.path + re.sub(rf"(?<!\d){min(test.indices)}(?!\d)", "#", name)


def assign(
    planned: Sequence[Case], unrun: Sequence[Case], tests: Sequence[Test]
) -> dict[Case, list[Test]]:
    """Say which of a group's tests stand for each case that another process collected.

    Equal ids pair up first, and then the remaining parameters of a function. A test that is still
    left over runs along with a `planned` neighbour. A case that the group lacks gets an empty list.
    """
    owners: dict[Test, Case] = {}
    for attribute in ("nodeid", "function"):
        free: dict[Hashable, deque[Case]] = defaultdict(deque)
        taken = set(owners.values())
        for case in (*planned, *unrun):
            if case not in taken:
                free[getattr(case, attribute)].append(case)
        for test in tests:
            if test not in owners and (queue := free[getattr(test.case, attribute)]):
                owners[test] = queue.popleft()
    assigned: dict[Case, list[Test]] = {case: [] for case in planned}
    tests = [test for test in tests if test not in owners or owners[test] in assigned]
    neighbour = next((owners[test] for test in tests if test in owners), planned[0])
    for test in tests:
        neighbour = owners.get(test, neighbour)
        assigned[neighbour].append(test)
    return assigned


def link(tests: Sequence[Test], ahead: RunAhead) -> None:
    """Note the order of `tests`."""
    following: dict[int, int] = {}
    later: Test | None = None
    for test in reversed(tests):
        test.following = dict(following)
        test.is_last = later is None and ahead == RunAhead.ALL
        if later and (
            ahead == RunAhead.ALL or (ahead == RunAhead.FILE and later.case.path == test.case.path)
        ):
            test.successor = later
        following |= test.indices
        later = test
