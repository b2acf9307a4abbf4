"""Runs Python after a traced function has run, and renews traces that are out of date.

What Python does around a graph leaves the graph itself alone. So it is saved and compiled as it
was, and errors keep their class.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from hvdlib._core.runtime import current_runtime
from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops.op_keys import attached
from hvdlib.tensorflow._patches import (
    ConcreteFunction,
    Function,
    is_eager,
    new_variable,
    read_handle,
)

_NOTES = "_hvdlib_notes"


class Event:
    """`action(count, in_loop)` is called as soon as Python can know that the event has happened:
    at once in eager mode, and otherwise after the outermost function has run."""

    def __init__(self, action: Callable[[int, bool], None], is_step: bool = False) -> None:
        self.action, self.is_step = action, is_step
        # Only branches and loops need to count when they run.
        self.counter: tf.Variable | None = None
        self._counted = 0

    @property
    def variables(self) -> list[tf.Variable]:
        return [] if self.counter is None else [self.counter]

    def happen(self, count: int = 1) -> None:
        if is_eager():
            self.action(count, False)
        elif _is_observable():
            graph = tf.compat.v1.get_default_graph()
            if graph.is_control_flow_graph:
                self._counter().assign_add([count], read_value=False)
                _current_notes().counted[self] = None
            else:
                _current_notes().fixed[self] += count

    def take_count(self) -> int:
        assert self.counter is not None
        count = int(memoryview(read_handle(self.counter.handle, tf.int64))[0])
        earlier, self._counted = self._counted, count
        return count - earlier

    def _counter(self) -> tf.Variable:
        if self.counter is None:
            with tf.init_scope(), tf.device("/device:CPU:0"):
                self.counter = new_variable([0], False, dtype=tf.int64, name="occurrences")
        return self.counter


def _note_join(count: int, in_loop: bool) -> None:
    current_runtime().joins += count


JOIN = Event(_note_join)


@dataclass
class _Notes:
    """Of a function's graph, with the functions that it calls."""

    fixed: Counter[Event] = field(default_factory=Counter)
    counted: dict[Event, None] = field(default_factory=dict)
    error_message: str | None = None

    def act(self) -> None:
        if not self.counted and JOIN not in self.fixed:
            for event, count in self.fixed.items():
                event.action(count, False)
            return
        counts = {event: (count, False) for event, count in self.fixed.items()}
        for event in self.counted:
            if count := event.take_count():
                counts[event] = count + self.fixed[event], True
        # Around a join(), the ranks have taken different numbers of steps.
        has_joined = JOIN in counts
        for event, arguments in counts.items():
            if not (has_joined and event.is_step):
                event.action(*arguments)

    def pass_to_caller(self) -> None:
        if _is_observable():
            for event, count in self.fixed.items():
                event.happen(count)
            _current_notes().counted.update(self.counted)


def _is_observable() -> bool:
    return tf.compat.v1.executing_eagerly_outside_functions() and not _patches.is_saving()


def _current_notes() -> _Notes:
    graph = tf.compat.v1.get_default_graph()
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    return _notes_of(graph)


def _notes_of(graph: tf.Graph) -> _Notes:
    return attached(graph, _NOTES, _Notes)


def _acting_afterwards(plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        notes = getattr(function.graph, _NOTES, None)
        if notes is None:
            return plain(function, *args, **kwargs)
        if notes.error_message is not None:
            raise ValueError(notes.error_message)
        results = plain(function, *args, **kwargs)
        if is_eager():
            notes.act()
        else:
            notes.pass_to_caller()
        return results

    return call


def retrace_updates(variables: list[tf.Variable], since: str) -> None:
    _retrace(variables, since, everything=False)


def retrace_everything(variables: list[tf.Variable], since: str) -> None:
    _retrace(variables, since, everything=True)


def _retrace(variables: list[tf.Variable], since: str, everything: bool) -> None:
    """A concrete function cannot trace again, so one that uses the variables refuses to run."""
    if not variables or not tf.compat.v1.executing_eagerly_outside_functions():
        return
    handles = {id(variable.handle) for variable in variables}
    # TensorFlow keeps no list of its functions.
    functions = [f for f in gc.get_objects() if issubclass(type(f), (Function, ConcreteFunction))]
    stale = set()
    for function in functions:
        if isinstance(function, ConcreteFunction) and _uses(function, handles, not everything):
            stale.add(id(function))
            _notes_of(function.graph).error_message = (
                f"the concrete function {function.graph.name} was traced before {since}, and "
                "would go on as before; call get_concrete_function again"
            )
    for function in functions:
        if isinstance(function, Function):
            cache = _patches.traces_of(function)
            if everything or not stale.isdisjoint(map(id, cache.values())):
                cache.clear()


def _uses(function: Any, handles: set[int], to_write: bool) -> bool:
    graph = function.graph
    if _patches.was_loaded(graph):  # No live layer went into it.
        return False
    used = {id(inner) for outer, inner in graph.captures if id(outer) in handles}
    if used and to_write:
        used -= {id(graph.inputs[index]) for index in _patches.read_only_inputs(graph)}
    return bool(used)


_patches.wrap_calls(_acting_afterwards)
