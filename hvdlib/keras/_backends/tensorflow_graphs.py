"""Runs Python after a traced function has run, and renews traces that are out of date.

What Python does around a graph leaves the graph itself alone. So it is saved and compiled as it
was, and errors keep their class.
"""

from __future__ import annotations

import functools
import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from hvdlib._core.runtime import current_runtime
from hvdlib.tensorflow import _patches

_PACKAGE = "eager.polymorphic_function"
_Function = _patches.find(f"{_PACKAGE}.polymorphic_function", "Function")
_ConcreteFunction = _patches.find(f"{_PACKAGE}.concrete_function", "ConcreteFunction")
_call_flat = _patches.find(f"{_PACKAGE}.concrete_function", "ConcreteFunction._call_flat")
_read_only_inputs = _patches.find(
    "framework.auto_control_deps_utils", "get_read_only_resource_input_indices_graph"
)
# Without the checks of the public forms, which take longer than the calls themselves.
read_handle = _patches.find("ops.gen_resource_variable_ops", "read_variable_op")
_is_eager = _patches.find("eager.context", "executing_eagerly")
# Unlike tf.Variable, it may be called in any trace of a function, and not only in the first.
new_variable = _patches.find("ops.resource_variable_ops", "ResourceVariable")

_NOTES = "_hvdlib_notes"


class Event:
    """`action(count, in_loop)` is called as soon as Python can know that the event has happened:
    at once in eager mode, and otherwise after the outermost function has run."""

    def __init__(self, action: Callable[[int, bool], None], is_step: bool = False) -> None:
        self.action, self.is_step = action, is_step
        # Only branches and loops need to count when they run.
        self.counter: tf.Variable | None = None
        self._counted = 0

    def happen(self, count: int = 1) -> None:
        if _is_eager():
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
        total = int(memoryview(read_handle(self.counter.handle, tf.int64))[0])
        earlier, self._counted = self._counted, total
        return total - earlier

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
    refusal: str | None = None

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
    if not hasattr(graph, _NOTES):
        setattr(graph, _NOTES, _Notes())
    notes: _Notes = getattr(graph, _NOTES)
    return notes


@functools.wraps(_call_flat)
def _call_and_act(function: Any, *args: Any, **kwargs: Any) -> Any:
    notes = getattr(function.graph, _NOTES, None)
    if notes is None:
        return _call_flat(function, *args, **kwargs)
    if notes.refusal is not None:
        raise ValueError(notes.refusal)
    results = _call_flat(function, *args, **kwargs)
    if _is_eager():
        notes.act()
    else:
        notes.pass_to_caller()
    return results


def retrace_updates(variables: list[tf.Variable], since: str) -> None:
    """Makes each `tf.function` that writes one of the variables trace again."""
    _retrace(variables, since, everything=False)


def retrace_everything(variables: list[tf.Variable], since: str) -> None:
    """For values that Python has put into graphs, which leave no sign of where they went."""
    _retrace(variables, since, everything=True)


def _retrace(variables: list[tf.Variable], since: str, everything: bool) -> None:
    """A concrete function cannot trace again, so one that uses the variables refuses to run."""
    if not variables or not tf.compat.v1.executing_eagerly_outside_functions():
        return
    handles = {id(variable.handle) for variable in variables}
    # TensorFlow keeps no list of its functions.
    functions = [f for f in gc.get_objects() if issubclass(type(f), (_Function, _ConcreteFunction))]
    stale = set()
    for function in functions:
        if isinstance(function, _ConcreteFunction) and _uses(function, handles, not everything):
            stale.add(id(function))
            _notes_of(function.graph).refusal = (
                f"the concrete function {function.graph.name} was traced before {since}, and "
                "would go on as before; call get_concrete_function again"
            )
    for function in functions:
        if isinstance(function, _Function):
            cache = function._function_cache
            if everything or not stale.isdisjoint(map(id, cache.values())):
                cache.clear()


def _uses(function: Any, handles: set[int], to_write: bool) -> bool:
    graph = function.graph
    if graph._output_names is not None:  # Restored from a file, so no live layer went into it.
        return False
    used = {id(inner) for outer, inner in graph.captures if id(outer) in handles}
    if used and to_write:
        used -= {id(graph.inputs[index]) for index in _read_only_inputs(graph)}
    return bool(used)


_ConcreteFunction._call_flat = _call_and_act
