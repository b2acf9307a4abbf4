"""The *traits* that tell collectives or variables apart: names, lines, loops and data flow.

They are put in terms that ranks are likely to share.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import itertools
import numbers
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdlib.tensorflow import _patches
from hvdlib.tensorflow._ops import call_sites, op_keys

# How many tensors around a node are looked at. Traits only add evidence, and graphs are large.
_NEIGHBOURS = 48
_INPUTS = ("Placeholder", "VarHandleOp", "VariableV2")
_DICTS = (dict, OrderedDict, defaultdict)
_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")
_UNPACKS = ("UNPACK_SEQUENCE", "UNPACK_EX", "EXTENDED_ARG")


class Numbered(NamedTuple):
    """A name such as "dense_3". Ranks differ in the numbers, but not in which is the lower."""

    stem: str
    numbers: tuple[int, ...]


def numbered(name: str, *serial: int) -> Numbered:
    found: list[int] = []
    for part in name.split("/"):
        match = op_keys.SERIAL_NUMBERS.search(part)
        found += [*map(int, match[0].split("_")[1:] if match else ()), -1]
    return Numbered(op_keys.SERIAL_NUMBERS.sub("", name), (*found, *serial))


def of_variable(variable: tf.Variable) -> Numbered:
    return numbered(variable.name.rpartition(":")[0], _patches.serial_number(variable))


def ranked(names: Sequence[Numbered]) -> list[str]:
    """With each one's position among those of its stem, instead of its numbers."""
    texts = {}
    for stem, same in itertools.groupby(sorted(set(names)), lambda name: name.stem):
        group = list(same)
        for position, name in enumerate(group):
            texts[name] = f"{stem} #{position + 1}" if len(group) > 1 else stem
    return [texts[name] for name in names]


class Call(NamedTuple):
    """Where the program is, within the function that is being traced."""

    stack: tuple[str, ...]  # outermost first
    # By loop variable. Text is in quotes.
    loops: dict[str, str]
    # The variables that the result is about to be assigned to.
    targets: str


def of_call() -> Call:
    frames = list(_program_frames())
    lines, loops = [], {}
    for depth, frame in enumerate(frames):
        function = f"{os.path.basename(_path(frame))}:{frame.f_code.co_name}"
        lines.append(f"{function}:{frame.f_lineno}")
        for name in _loop_variables(frame.f_code):
            value = frame.f_locals.get(name)
            for position, text in enumerate(_plain_parts(value) or _key_of(value, frames)):
                loops[f"{depth}:{function}:{name}:{position}"] = text
    targets = [_targets(frame.f_code).get(frame.f_lasti, "") for frame in frames]
    return Call(tuple(reversed(lines)), loops, " ".join(filter(None, targets)))


def _program_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _patches.TRACER:
        if not call_sites.is_library(_path(frame)):
            yield frame
        frame = frame.f_back


def _path(frame: FrameType) -> str:
    """Autograph's copy of a function has a random file name, but keeps its globals."""
    return str(frame.f_globals.get("__file__"))


def _key_of(value: Any, frames: Sequence[FrameType]) -> list[str]:
    """For a loop over the values of a dict that the program's functions have a name for."""
    if tf.is_tensor(value) or isinstance(value, np.ndarray | float) or callable(value):
        for frame in frames:
            visible: list[Any] = [*frame.f_locals.values()]
            visible += map(frame.f_globals.get, frame.f_code.co_names)
            for table in (seen for seen in visible if type(seen) in _DICTS):
                keys = [key for key, held in list(table.items()) if held is value]
                if len(keys) == 1:
                    return _plain_parts(keys[0])
    return []


@functools.lru_cache(1024)
def _targets(code: CodeType) -> dict[int, str]:
    """For each position in a call whose result is assigned to a variable, that variable."""
    return {
        position: store.argval if isinstance(store.argval, str) else store.argval[0]
        for call, store in itertools.pairwise(dis.get_instructions(code))
        if call.opname.startswith("CALL") and store.opname.startswith(_STORES)
        for position in range(call.offset, store.offset)
    }


@functools.lru_cache(1024)
def _loop_variables(code: CodeType) -> tuple[str, ...]:
    # Autograph makes a function of a loop's body, whose parameter is the item.
    names = list(code.co_varnames[: code.co_argcount] * code.co_name.startswith("loop_body"))
    in_target = False
    for instruction in dis.get_instructions(code):
        operation, stored = instruction.opname, instruction.argval
        if in_target and operation.startswith(_STORES):
            # Python 3.13 joins a store with the next store or load.
            both = [stored] if isinstance(stored, str) else list(stored)
            in_target = "LOAD" not in operation
            names += both if in_target else both[:1]
        else:
            in_target = operation == "FOR_ITER" or (in_target and operation in _UNPACKS)
    return tuple(dict.fromkeys(names))


def _plain_parts(value: Any) -> list[str]:
    """Numbers other than integers are more likely to be this rank's data than to name something."""
    if isinstance(value, tuple):
        return [text for part in value[:4] for text in _plain_parts(part)]
    if isinstance(value, enum.Enum):
        return [repr(value.name)]
    if isinstance(value, str | bytes):
        return [repr(str(value)[:100])]
    return [str(value)] if type(value) is not bool and isinstance(value, numbers.Integral) else []


def sources(operation: tf.Operation) -> Numbered | None:
    """The nearest argument, placeholder or variable from which the node's inputs are computed."""
    for tensor in _nearest(operation.inputs, _earlier):
        if not tf.is_symbolic_tensor(tensor):
            variables = getattr(operation.graph, "variables", ())
            if owners := [v for v in variables if _patches.has_handle(v, tensor)]:
                return of_variable(owners[0])
        elif tensor.op.type in _INPUTS and not _earlier(tensor):
            return numbered(tensor.op.name)
    return None


def flow(operation: tf.Operation) -> str | None:
    """How the node's inputs are computed, and which of the function's results it leads to."""
    results = {id(tensor): n for n, tensor in enumerate(getattr(operation.graph, "outputs", ()))}
    reached = [results[id(t)] for t in _nearest(operation.outputs, _later) if id(t) in results]
    if not reached:
        return None
    return repr([reached[0], *map(_described, _nearest(operation.inputs, _earlier))])


def sends_zeros(operation: tf.Operation) -> bool:
    return any(map(_is_zero, operation.inputs))


def _nearest(start: Iterable[Any], step: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    waiting, seen = deque(start), set[int]()
    while waiting and len(seen) < _NEIGHBOURS:
        tensor = waiting.popleft()
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield tensor
            waiting += step(tensor)


def _earlier(tensor: Any) -> list[Any]:
    if not tf.is_symbolic_tensor(tensor):
        return []
    if tensor.op.type != "Placeholder":
        return list(tensor.op.inputs)
    return [outer for outer, inner in getattr(tensor.graph, "captures", ()) if inner is tensor]


def _later(tensor: tf.Tensor) -> list[tf.Tensor]:
    return [output for consumer in tensor.consumers() for output in consumer.outputs]


def _described(tensor: Any) -> object:
    if not tf.is_symbolic_tensor(tensor):
        return "captured"
    if tensor.op.type == "Placeholder" and not _earlier(tensor):
        return tensor.op.name
    value = _constant(tensor)
    return (tensor.op.type, tensor.value_index) if value is None else value.tolist()


def _constant(tensor: tf.Tensor) -> Any:
    is_small = tensor.op.type == "Const" and tensor.shape.num_elements() <= _NEIGHBOURS
    return np.asarray(tf.get_static_value(tensor)) if is_small else None


def _is_zero(tensor: tf.Tensor) -> bool:
    operation = tensor.op
    if operation.type == "Const":
        return not np.any(tf.get_static_value(tensor))
    factors = operation.inputs if operation.type in ("Mul", "Fill") else ()
    return operation.type == "ZerosLike" or any(
        factor.op.type in ("Const", "ZerosLike") and _is_zero(factor) for factor in factors
    )
