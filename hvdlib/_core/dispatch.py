"""The one path from any collective call to the engine.

Python's ways of writing an argument are sorted out here. The rules for the values are in
native/engine/operations/arguments.cc, which the fast path and TensorFlow's kernels use too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, KeysView, Mapping, Set
from contextlib import suppress
from typing import Any, Generic

import numpy as np

from hvdlib import _native
from hvdlib._core import gpu_results, hooks
from hvdlib._core.arrays import ArrayLibrary, Layout, T
from hvdlib._core.handles import once
from hvdlib._core.process_set import Binding, ProcessSet, binding_of, global_process_set, usable
from hvdlib._core.runtime import active_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib._native import Kind, Role, Session

# Plain integers, as in Horovod.
Average, Sum, Adasum, Min, Max, Product = range(6)
# A global is read several times as fast as a member of an enum.
ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCESCATTER, BARRIER, JOIN, *_ = Kind
*_, REDUCE, GATHER, SCATTER, SEND, RECV = Kind
_GATHERING = (ALLGATHER, ALLTOALL, GATHER, SCATTER)

_BY_KEYWORD = "pass options by keyword, as in op=hvd.Sum"


def note_rejection(process_set: ProcessSet, name: object) -> None:
    """Call this when a collective raises before it is submitted. The engine then makes sure that
    this rank's next unnamed call is not taken for the one that it has just skipped."""
    # A call whose process set is itself at fault was most likely meant for the global one.
    binding = binding_of(process_set) or binding_of(global_process_set)
    if binding is not None and not (isinstance(name, str) and name):
        binding.session.reject(binding.key)


class Caller(Generic[T]):
    def __init__(self, arrays: ArrayLibrary[T]) -> None:
        self._arrays = arrays

    def call(
        self,
        kind: Kind,
        tensors: Iterable[Any],
        detail: Any,
        name: str | None,
        process_set: ProcessSet,
        in_place: bool = False,
        later: Callable[[list[Any]], Any] | None = None,
        out: T | None = None,
    ) -> Any:
        """Returns a result for each tensor. Given `later`, it returns a handle instead, and
        `synchronize` gives `later(results)`.

        `detail` is (average, op, prescale, postscale) to reduce, to which an adapter's own
        allreduce adds its role, and a rooted one that and the root rank. For the other kinds it is
        the root rank, the splits, or both to scatter. `out` is for a single tensor.
        """
        observer = hooks.observer
        if observer is not None:
            observer("submit")
        arrays = self._arrays
        try:
            binding = usable(process_set)
            session = binding.session
            if type(tensors) is not tuple:
                tensors = as_group(tensors)
            prepared: list[T] = []
            inputs = []
            copied: dict[int, Layout] | None = None
            for tensor in tensors:
                dense, native, layout = arrays.prepare(tensor, in_place, later is None, session)
                if in_place and layout is not None:
                    copied = copied or {}
                    copied[len(prepared)] = layout
                prepared.append(dense)
                inputs.append(native)
            if kind is ALLREDUCE or kind is REDUCESCATTER or kind is REDUCE:
                detail = _reduction(*detail)
            elif kind is ALLTOALL and detail is not None:
                detail = _counts(detail)
            elif kind is SCATTER and detail[1] is not None:
                detail = detail[0], _counts(detail[1])
            written = None
            if in_place:
                written, results, outputs = tensors, prepared, inputs
            elif (kind is REDUCE or kind is GATHER) and not _is_root(binding, kind, detail):
                written, results, outputs, out = (), [], [], None
            elif out is None:
                results, outputs = self._outputs(kind, binding, prepared)
            else:
                arrays.check_output(out, tensors[0])
                dense, native, layout = arrays.prepare(out, True, later is None, session)
                written, results, outputs = (out,), [dense], [native]
                copied = None if layout is None else {0: layout}
                if _native.overwrites(kind, inputs[0], native):
                    inputs = [self._copy(prepared[0], session)]
            if later is not None and kind in _GATHERING and inputs and type(inputs[0]) is tuple:
                gpu_results.serve(session)
        except Exception:
            note_rejection(process_set, name)
            raise

        native_set, has_out = binding.native_set, out is not None
        if later is not None:
            call = native_set, kind, name, inputs, outputs, detail, copied, has_out
            deliver = once(self._deliver) if copied else self._deliver
            outcome = later, kind, written, results
            return session.submit(*call, deliver, outcome, written is not None)
        gathered = session.run(native_set, kind, name, inputs, outputs, detail, copied, has_out)
        return self._finish(kind, written, results, gathered)

    def message(
        self,
        kind: Kind,
        tensor: Any,
        peer: object,
        tag: object,
        process_set: ProcessSet,
        *,
        blocks: bool,
    ) -> Any:
        """Sends or receives. Returns a handle unless it `blocks`."""
        if hooks.observer is not None:
            hooks.observer("submit")
        arrays, binding, writes = self._arrays, usable(process_set), kind is RECV
        session = binding.session
        dense, native, layout = arrays.prepare(tensor, writes, blocks, session)
        if isinstance(native, tuple):  # on a GPU
            layout = arrays.layout(tensor)
            session.check_memory(layout, writes)
            dense, native = arrays.on_host(dense)
        copied = {0: layout} if writes and layout is not None else None

        def finish(source: int | None) -> int | None:
            if writes:
                arrays.write_back(tensor, dense)
            return source

        outputs = [native] if writes else []
        call = binding.native_set, kind, None, [native], outputs, (peer, tag), copied, False
        return (
            finish(session.run(*call))
            if blocks
            else session.submit(*call, once(finish), (), writes)
        )

    def _copy(self, tensor: Any, session: Session) -> object:
        """The native form of a copy."""
        session.check_memory(self._arrays.layout(tensor), False)
        copy, native = self._arrays.empty(tensor, tensor.shape)
        self._arrays.write_back(copy, tensor)
        return native

    def _assign(self, out: T, result: T, session: Session) -> None:
        """For a result that the engine could not write to `out` itself."""
        dense, native, _ = self._arrays.prepare(result, False, True, session)
        _native.check_output(native, self._arrays.prepare(out, True, True, session)[1])
        self._arrays.write_back(out, dense)

    def _deliver(self, later: Callable[[list[Any]], Any], *outcome: Any) -> Any:
        return later(self._finish(*outcome))

    def _outputs(
        self, kind: Kind, binding: Binding, prepared: list[Any]
    ) -> tuple[list[T], list[object]]:
        results, outputs = [], []
        if kind not in _GATHERING:
            for tensor in prepared:
                shape = tensor.shape
                if kind is REDUCESCATTER:
                    shape = _native.scattered_shape(shape, binding.native_set)
                result, native = self._arrays.empty(tensor, shape)
                results.append(result)
                outputs.append(native)
        return results, outputs

    def _finish(
        self, kind: Kind, written: tuple[T, ...] | None, results: list[T], gathered: Any
    ) -> Any:
        arrays = self._arrays
        if written is not None:
            for index, tensor in enumerate(written):
                arrays.write_back(tensor, results[index])
            if kind is ALLTOALL:
                return [(written[0], arrays.from_counts(gathered[0][1]))]
            return written if written or kind not in (REDUCE, GATHER) else [None]
        if gathered is None:
            return results
        if kind is JOIN:
            if runtime := active_runtime():
                runtime.joins += 1
            return [gathered]
        return self._adopt(kind, gathered)

    def _adopt(self, kind: Kind, gathered: list[tuple[object, list[int]]]) -> list[Any]:
        arrays = self._arrays
        if kind is ALLTOALL:
            return [(arrays.adopt(native), arrays.from_counts(rows)) for native, rows in gathered]
        return [arrays.adopt(native) for native, _ in gathered]


def is_list(value: object) -> bool:
    """Iterating over a dict would give its keys, and over a set an order that differs by rank."""
    is_unordered = isinstance(value, Set) and not isinstance(value, KeysView)
    is_other = is_unordered or isinstance(value, Mapping | str | bytes)
    return isinstance(value, Iterable) and not is_other


def is_group(tensors: object) -> bool:
    # Iterating over one tensor would quietly make a group of its rows.
    return type(tensors) in (tuple, list) or (is_list(tensors) and not hasattr(tensors, "shape"))


def as_group(tensors: Any) -> tuple[Any, ...]:
    if not is_group(tensors):
        hint = "; pass its values()" if isinstance(tensors, Mapping) else ""
        raise ValueError(f"a grouped operation takes a list of tensors, not {type(tensors)}{hint}")
    return tuple(tensors)


def op_for_average(average: object, op: object) -> int:
    if op is not None:
        raise ValueError("give either op or the deprecated average, not both")
    if isinstance(average, str):
        raise ValueError(f"average must be True or False; did you mean name={average!r}?")
    # Sum is 1 and Average is 0, so that as truth values each would select the other.
    if not isinstance(average, bool | np.bool_):
        raise ValueError(f"average must be True or False, not {average!r}; {_BY_KEYWORD}")
    warn_caller("average is deprecated; use op=Average or op=Sum", DeprecationWarning)
    return Average if average else Sum


def refuse_misplaced(**ignored: object) -> None:
    """For Horovod's text parameters that have no effect, where an op would go unnoticed."""
    for parameter, value in ignored.items():
        if isinstance(value, int) or hasattr(value, "compress"):
            raise ValueError(f"{parameter} must be a string, not {value!r}; {_BY_KEYWORD}")


def malformed_splits(splits: object) -> ValueError:
    return ValueError(f"splits must be a flat list of integers, not {splits!r}")


def _reduction(
    average: object,
    op: object,
    prescale: object,
    postscale: object,
    role: Role = Role.PROGRAM,
    root: object = None,
) -> tuple[object, ...]:
    return op if average is None else op_for_average(average, op), prescale, postscale, role, root


def _is_root(binding: Binding, kind: Kind, detail: Any) -> bool:
    """The native module refuses what is no rank."""
    with suppress(TypeError):
        root = operator.index(detail[-1] if kind is REDUCE else detail)
        return root == binding.ranks[binding.index or 0]
    return False


def _counts(splits: Any) -> list[int]:
    listed = splits.tolist() if hasattr(splits, "shape") else splits
    if is_list(listed):
        with suppress(TypeError):
            return list(map(operator.index, listed))
    raise malformed_splits(splits)
