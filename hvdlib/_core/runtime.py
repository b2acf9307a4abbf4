"""The one object that owns a job's state, from `init` to `shutdown`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from hvdlib._bootstrap.job import Job
from hvdlib._core import hooks
from hvdlib._core.handles import abandon_all
from hvdlib._core.process_set import (
    NOT_INITIALISED,
    Binding,
    ProcessSet,
    bind,
    binding_of,
    expire,
    global_process_set,
    is_stale,
)
from hvdlib._settings import Settings

T = TypeVar("T")


class Runtime:
    def __init__(self, job: Job, settings: Settings, init_arguments: tuple[Any, Any]) -> None:
        self.job = job
        self.settings = settings
        self.init_arguments = init_arguments
        self.process_sets: dict[int, ProcessSet] = {}  # by id
        # These three are for elastic runs. See `registration`.
        self.dormant: dict[int, ProcessSet] = {}  # by id
        self.restored: dict[tuple[int, ...], int] = {}  # ids, until the program adds the set again
        self.is_catching_up = False  # the peers have long been past what the program now runs
        self.has_pinned_gpu = False  # so `pin_device` has ruled on sharing
        self.gpu_claim = ExitStack()  # see `_devices.choice`
        self.joins = 0  # that have ended; after one, the ranks have taken different steps
        self._adapter_states: dict[object, Any] = {}
        self._keys = itertools.count(1)
        self._bind(global_process_set, 0, list(range(job.size)), 0)

    def state_of(self, kind: Callable[[], T]) -> T:
        """An adapter's state for this job: the one instance of `kind`, made on first use."""
        if kind not in self._adapter_states:
            self._adapter_states.setdefault(kind, kind())  # another thread may have been faster
        state: T = self._adapter_states[kind]
        return state

    def register(
        self, process_set: ProcessSet, ranks: list[int], set_id: int | None = None
    ) -> None:
        """Every rank registers the same sets in the same order, and so numbers them alike."""
        key = next(self._keys)
        self.job.add_set(key, ranks)
        taken = self.process_sets | self.dormant
        set_id = set_id or next(n for n in itertools.count() if n not in taken)
        self._bind(process_set, key, ranks, set_id)

    def unregister(self, binding: Binding) -> None:
        bind(self.process_sets.pop(binding.id), None)
        self.forget_restored(binding.id)
        _tell_listeners()
        self.job.session.remove_set(binding.key)

    def replace(self, set_id: int, replacement: ProcessSet | None) -> ProcessSet:
        """Returns the set with this id, which from now on is `replacement` if that is given."""
        table = self.dormant if set_id in self.dormant else self.process_sets
        previous = table[set_id]
        if replacement is not None and replacement is not previous:
            if is_stale(previous):
                expire(replacement)
            else:
                bind(replacement, binding_of(previous))
            expire(previous)
            table[set_id] = replacement
        return table[set_id]

    def forget_restored(self, set_id: int) -> None:
        self.dormant.pop(set_id, None)
        self.restored = {ranks: n for ranks, n in self.restored.items() if n != set_id}

    def _bind(self, process_set: ProcessSet, key: int, ranks: list[int], set_id: int) -> None:
        index = ranks.index(self.job.rank) if self.job.rank in ranks else None
        process_set.ranks = list(ranks)
        native_set = None if index is None else self.job.session.bind_set(set_id, key, ranks, index)
        binding = Binding(self.job.session, set_id, key, ranks, index, native_set)
        bind(process_set, binding)
        self.process_sets[set_id] = process_set
        _tell_listeners()

    def release(self) -> None:
        """After shutdown, when no work is running any more."""
        for process_set in self.process_sets.values():
            if process_set is not global_process_set:  # which is never stale
                expire(process_set)
        bind(global_process_set, None)
        global_process_set.ranks = None
        self.gpu_claim.close()
        abandon_all(self.job.session)


_active: Runtime | None = None  # Written under the lifecycle lock.


def active_runtime() -> Runtime | None:
    return _active


def current_runtime() -> Runtime:
    if _active is None:
        raise ValueError(NOT_INITIALISED)
    return _active


def open_runtime(job: Job, settings: Settings, init_arguments: tuple[Any, Any]) -> Runtime:
    global _active
    drop_runtime()  # A forked child still has its parent's.
    runtime = _active = Runtime(job, settings, init_arguments)
    hooks.own_job = job
    _tell_listeners()
    return runtime


def drop_runtime() -> None:
    global _active
    runtime, _active, hooks.own_job = _active, None, None
    if runtime is not None:
        runtime.release()
        _tell_listeners()


def _tell_listeners() -> None:
    for listener in hooks.runtime_listeners:
        listener()
