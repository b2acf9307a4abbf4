"""The state of one `init`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from hvdlib._bootstrap.job import Job
from hvdlib._bootstrap.tcp import Gather
from hvdlib._core.process_set import NOT_INITIALISED, Binding, ProcessSet, global_process_set
from hvdlib._settings import Settings

# Hears "init", "submit", "wait" and "shutdown" just before each. See hvdlib._core.supervision.
observer: Callable[[str], None] | None = None
# Written under the lifecycle lock.
active: Runtime | None = None
# Called after `active` or its process sets have changed, for code that cannot ask Python.
mirrors: list[Callable[[], None]] = []


class Runtime:
    def __init__(self, job: Job, settings: Settings, init_arguments: tuple[Any, Any]) -> None:
        self.job = job
        self.settings = settings
        self.init_arguments = init_arguments
        self.process_sets: dict[int, ProcessSet] = {}  # by id
        # These three are for elastic runs. See hvdlib._core.registration.
        self.dormant: dict[int, ProcessSet] = {}  # by id
        self.restored: dict[tuple[int, ...], int] = {}  # ids, until the program adds the set again
        self.is_catching_up = False  # the peers have long been past what the program now runs
        self.timeline: Any = None
        self.joins = 0  # that have ended; after one, the ranks have taken different steps
        self._keys = itertools.count(1)
        self._bind(global_process_set, 0, list(range(len(job.hosts))), 0)

    def register(
        self, process_set: ProcessSet, ranks: list[int], gather: Gather, set_id: int | None = None
    ) -> None:
        """Every rank registers the same sets in the same order, and so numbers them alike."""
        key = next(self._keys)
        self.job.add_set(key, ranks, gather)
        taken = self.process_sets | self.dormant
        set_id = set_id or next(n for n in itertools.count() if n not in taken)
        self._bind(process_set, key, ranks, set_id)

    def hand_over(self, set_id: int, heir: ProcessSet | None) -> ProcessSet:
        """Returns the set with this id, whose place `heir` takes."""
        table = self.dormant if set_id in self.dormant else self.process_sets
        holder = table[set_id]
        if heir is not None and heir is not holder:
            heir._binding, heir._stale = holder._binding, holder._stale
            holder._binding, holder._stale = None, True
            table[set_id] = heir
        return table[set_id]

    def forget_restored(self, set_id: int) -> None:
        self.dormant.pop(set_id, None)
        self.restored = {ranks: n for ranks, n in self.restored.items() if n != set_id}

    def _bind(self, process_set: ProcessSet, key: int, ranks: list[int], set_id: int) -> None:
        index = ranks.index(self.job.rank) if self.job.rank in ranks else None
        process_set.ranks = list(ranks)
        native_set = None if index is None else self.job.session.bind_set(set_id, key, ranks, index)
        process_set._binding = Binding(self.job.session, set_id, key, ranks, index, native_set)
        process_set._stale = False
        self.process_sets[set_id] = process_set
        update_mirrors()

    def unregister(self, binding: Binding) -> None:
        self.process_sets.pop(binding.id)._binding = None
        self.forget_restored(binding.id)
        update_mirrors()
        self.job.session.remove_set(binding.key)

    def expire_process_sets(self) -> None:
        for process_set in self.process_sets.values():
            process_set._binding = None
            process_set._stale = process_set is not global_process_set
        global_process_set.ranks = None


def update_mirrors() -> None:
    for update in mirrors:
        update()


def current() -> Runtime:
    if active is None:
        raise ValueError(NOT_INITIALISED)
    return active
