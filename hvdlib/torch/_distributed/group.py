"""The process group: each of torch's calls, in terms of the engine's.

torch's C++ classes cannot be extended without compiling against them, but its ProcessGroup can in
Python. That hides the overloads of torch's methods, so each method here takes those too: options,
or a bare op or root, and tensors without their lists.
"""

# One signature stands for each method's overloads.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from _hvdbase.torch_backend import NAME
from hvdlib._core.dispatch import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECV,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
)
from hvdlib.torch._distributed import c10d, reductions
from hvdlib.torch._distributed.calls import Calls
from hvdlib.torch._distributed.errors import ArgumentError

_OPTIONS = c10d.native
_OPTION_TYPES = frozenset(kind for name, kind in vars(_OPTIONS).items() if name.endswith("Options"))


def _options(
    kind: Any, opts: Any = None, timeout: Any = None, root: Any = None, op: Any = None
) -> Any:
    """`opts` may be in the place of the root, the op or the timeout, whichever comes first."""
    if type(opts) in _OPTION_TYPES:
        return opts
    options = kind()
    if hasattr(options, "rootRank"):
        options.rootRank = (opts if root is None else root) or 0
    elif isinstance(opts, timedelta):
        timeout = opts
    elif opts is not None:
        op = opts
    if op is not None:
        options.reduceOp = op
    if timeout is not None:
        options.timeout = timeout
    return options


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _inner(lists: Any) -> list[Tensor]:
    """Of one list of tensors that may be wrapped in another."""
    is_wrapped = len(lists) == 1 and not isinstance(lists[0], Tensor)
    return list(lists[0] if is_wrapped else lists)


@c10d.never_compiled
class Group(dist.ProcessGroup):
    # torch asks these of a group's backend, which here is the group itself.
    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, calls: Calls, store: c10d.Store, devices: list[str]) -> None:
        super().__init__(calls.index, len(calls.ranks))  # type: ignore[call-arg]
        self._store = store
        self._calls = calls
        self._run = calls.run
        self._try_allreduce = calls.native.try_allreduce
        self._members = len(calls.ranks)
        self._name = self._description = ""
        self._devices = devices

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Any:
        # The usual call costs less than the Python code below would.
        is_usual = type(opts) is _OPTIONS.AllreduceOptions and not opts.asyncOp
        if (
            is_usual
            and not c10d.count_dispatch_modes()
            and self._try_allreduce(tensors, hash(opts.reduceOp), opts.timeout)
        ):
            return None
        opts = _options(_OPTIONS.AllreduceOptions, opts, timeout, op=op)
        if type(tensors) is not list or len(tensors) != 1 or tensors[0].is_sparse:
            return reductions.allreduce_as_one(self._calls, _listed(tensors), opts)
        work = reductions.reduce(self._calls, ALLREDUCE, tensors, [], opts)
        if work is not None and tensors[0].numel() == 1:
            c10d.keep_for_reducer(work)
        return work

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        opts = _options(_OPTIONS.AllreduceCoalescedOptions, opts)
        return reductions.reduce(self._calls, ALLREDUCE, _listed(tensors), [], opts)

    def reduce(
        self,
        tensors: Any,
        opts: Any = None,
        op: Any = None,
        timeout: Any = None,
        *,
        root: Any = None,
    ) -> Any:
        opts = _options(_OPTIONS.ReduceOptions, opts, timeout, root, op)
        return reductions.reduce(self._calls, REDUCE, _listed(tensors), [], opts, opts.rootRank)

    def reduce_scatter(
        self,
        output_tensors: Any,
        input_tensors: Any,
        opts: Any = None,
        timeout: Any = None,
        *,
        op: Any = None,
    ) -> Any:
        opts = _options(_OPTIONS.ReduceScatterOptions, opts, timeout, op=op)
        output, parts = self._only(output_tensors), self._one_for_each(input_tensors, "input")
        whole, sizes = self._joined(parts), [part.numel() for part in parts]
        if len({part.shape for part in parts}) == 1:
            return reductions.reduce(self._calls, REDUCESCATTER, [whole], [output], opts)
        own = torch.split(whole, sizes)[self._calls.index]
        if (own.dtype, own.numel()) != (output.dtype, output.numel()):
            self._calls.refuse("reduce_scatter: the output differs from this rank's input")
        return reductions.reduce(self._calls, ALLREDUCE, [whole], [], opts, copies=[(output, own)])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        opts = _options(_OPTIONS.ReduceScatterOptions, opts)
        self._check_paired(outputs, inputs)
        return reductions.reduce(self._calls, REDUCESCATTER, list(inputs), list(outputs), opts)

    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Any:
        opts, tensors = _options(_OPTIONS.BroadcastOptions, opts, timeout, root), _listed(tensors)
        if not 0 <= opts.rootTensor < len(tensors):
            self._calls.refuse(
                f"broadcast: invalid root tensor {opts.rootTensor} of {len(tensors)}"
            )
        source = tensors[opts.rootTensor]
        copies = [(tensor, source) for tensor in tensors if tensor is not source]
        reductions.check_alike(self._calls, tensors)
        return self._run(BROADCAST, [source], [], opts, 0, opts.rootRank, None, copies, tensors)

    def allgather(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, timeout: Any = None
    ) -> Any:
        opts = _options(_OPTIONS.AllgatherOptions, opts, timeout)
        if len(inputs := _listed(input_tensors)) > 1:
            # Every output list gets each member's inputs in turn.
            self._check_paired(output_tensors, inputs)
            return self._gather_joined(inputs, [list(each) for each in output_tensors], opts)
        tensor, parts = self._only(inputs), self._one_for_each(output_tensors, "output")
        is_even = all(part.shape == tensor.shape for part in parts)
        counts = None if is_even else [each.numel() for each in (tensor, *parts)]
        return self._run(ALLGATHER, [tensor], parts, opts, 0, 0, counts)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any = None) -> Any:
        if len(output_lists) != self._members:
            self._calls.refuse("allgather_coalesced: the output lists must be one for each rank")
        outputs = [tensor for tensors in output_lists for tensor in tensors]
        return self._gather_joined(input_list, [outputs], _options(_OPTIONS.AllgatherOptions, opts))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self._run(ALLGATHER, [input], [output], _options(_OPTIONS.AllgatherOptions, opts))

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        self._check_paired(outputs, inputs)
        opts = _options(_OPTIONS.AllgatherOptions, opts)
        return self._run(ALLGATHER, list(inputs), list(outputs), opts)

    def gather(
        self,
        output_tensors: Any,
        input_tensors: Any,
        opts: Any = None,
        timeout: Any = None,
        *,
        root: Any = None,
    ) -> Any:
        opts = _options(_OPTIONS.GatherOptions, opts, timeout, root)
        parts = self._roots_list(output_tensors, opts, "output")
        return self._run(
            GATHER, [self._only(input_tensors)], parts, opts, 0, opts.rootRank, results=parts
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = _options(_OPTIONS.GatherOptions, opts)
        outputs = [output] if opts.rootRank == self._calls.index else []
        return self._run(GATHER, [input], outputs, opts, 0, opts.rootRank, results=outputs)

    gather_into_tensor = gather_single

    def scatter(
        self,
        output_tensors: Any,
        input_tensors: Any,
        opts: Any = None,
        timeout: Any = None,
        *,
        root: Any = None,
    ) -> Any:
        opts = _options(_OPTIONS.ScatterOptions, opts, timeout, root)
        parts = self._roots_list(input_tensors, opts, "input")
        if len({part.numel() for part in parts}) > 1:
            self._calls.refuse("scatter: the tensors of the input list differ in size")
        whole = [self._joined(parts)] if parts else []
        return self._run(SCATTER, whole, [self._only(output_tensors)], opts, 0, opts.rootRank)

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        outputs, inputs = (
            self._one_for_each(output_tensors, "output"),
            self._one_for_each(input_tensors, "input"),
        )
        counts = [tensor.numel() for tensor in inputs + outputs]
        opts = _options(_OPTIONS.AllToAllOptions, opts)
        return self._run(ALLTOALL, [self._joined(inputs)], outputs, opts, 0, 0, counts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Any:
        opts = _options(_OPTIONS.AllToAllOptions, opts, timeout)
        counts = self._counts(input, input_split_sizes) + self._counts(output, output_split_sizes)
        return self._run(ALLTOALL, [input], [output], opts, 0, 0, counts)

    def barrier(self, opts: Any = None, timeout: Any = None) -> Any:
        opts = _options(_OPTIONS.BarrierOptions, opts, timeout)
        # As with NCCL, earlier calls are over on the GPU too.
        self._calls.native.finish_gpu_calls()
        self._calls.shared.job.session.finish_followed(True)
        return self._run(BARRIER, [], [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names all the ranks that are missing."""
        self.barrier(timeout=timeout).wait()

    def send(self, tensors: Any, dstRank: int, tag: int) -> Any:
        return self._calls.message(SEND, list(tensors), dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int) -> Any:
        if srcRank < 0:
            raise ArgumentError(f"recv: invalid rank {srcRank}; to receive from any, pass src=None")
        return self._calls.message(RECV, list(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int) -> Any:
        return self._calls.message(RECV, list(tensors), -1, tag)

    # The names that these have before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        """As on Gloo, late members can still come to the collectives that this one has started.
        A program that is handling an error need not wait for them."""
        try:
            if sys.exc_info()[0] is None and not self._calls.shared.job.session.inherited():
                self._calls.native.finish_collectives()
                self._calls.shared.job.session.finish_followed(True)
        finally:
            self._calls.shared.leave_set(self._calls.key, "destroyed the process group")

    def abort(self) -> None:
        self._calls.shared.job.session.abort_set(self._calls.key, "aborted the process group")
        Group.shutdown(self)

    def set_timeout(self, timeout: timedelta) -> None:
        self._calls.native.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(backend=NAME, _timeout=timedelta(seconds=self._calls.native.timeout))

    # torch's own versions of the following would use a C++ backend, which this group lacks.

    @property
    def _device_types(self) -> list[torch.device]:
        """While torch makes a group, it attaches hooks to the C++ backend of each device listed."""
        return list(map(torch.device, self._devices)) if c10d.is_registered(self) else []

    def _get_sequence_number_for_group(self) -> int:
        return self._calls.native.calls

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0."""

    def _has_hooks(self) -> bool:
        return False

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError("hvdlib does not split or merge groups; use dist.new_group")

    splitGroup = merge_remote_group = mergeRemoteGroup = split_group

    def _start_coalescing(self, device: torch.device) -> Any:
        raise ArgumentError("hvdlib coalesces calls without a device; leave out that argument")

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_backend(self, device: torch.device) -> Any:
        return self._get_backend(device)

    def get_group_store(self) -> c10d.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _only(self, tensors: Any) -> Tensor:
        if len(tensors := _listed(tensors)) != 1:
            self._calls.refuse(f"expected a list of one tensor, not of {len(tensors)}")
        return tensors[0]  # type: ignore[no-any-return]

    def _one_for_each(self, lists: Any, role: str) -> list[Tensor]:
        if len(tensors := _inner(lists)) != self._members:
            self._calls.refuse(
                f"the {role} list must have a tensor for each of the group's {self._members} "
                f"ranks, and has {len(tensors)}"
            )
        return tensors

    def _roots_list(self, lists: Any, opts: Any, role: str) -> list[Tensor]:
        if opts.rootRank == self._calls.index:
            return self._one_for_each(lists, role)
        if _inner(lists) and 0 <= opts.rootRank < self._members:
            self._calls.refuse(f"only the root passes an {role} list")
        return []

    def _check_paired(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        if len(outputs) != len(inputs):
            self._calls.refuse(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """A flat copy."""
        if len({(tensor.dtype, tensor.device) for tensor in tensors}) != 1:
            self._calls.refuse("a list needs one or more tensors, of one dtype and on one device")
        return torch.cat([tensor.reshape(-1) for tensor in self._calls.readable(tensors)])

    def _gather_joined(self, inputs: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Any:
        """Each of the `lists` gets the first member's inputs, then the second's, and so on."""
        own = self._joined(inputs)
        expected = [(tensor.dtype, tensor.shape) for tensor in inputs] * self._members
        if any([(each.dtype, each.shape) for each in outputs] != expected for outputs in lists):
            self._calls.refuse("the outputs must have the inputs' dtypes and shapes, for each rank")
        whole = own.new_empty(self._members * len(own))
        pieces = torch.split(whole, [shape.numel() for _, shape in expected])
        copies = [pair for outputs in lists for pair in zip(outputs, pieces, strict=True)]
        results = [tensor for tensor, _ in copies]
        return self._run(ALLGATHER, [own], [whole], opts, copies=copies, results=results)

    def _counts(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """The elements for each member, from the rows."""
        rows, row_size = len(tensor) if tensor.dim() else 1, tensor.shape[1:].numel()
        given = [int(split) for split in splits] or [rows // self._members] * self._members
        if len(given) != self._members or sum(given) != rows or min(given) < 0:
            how = f"as {given}" if len(splits) else "evenly"
            self._calls.refuse(
                f"all_to_all_single: {rows} rows cannot be split {how} among {self._members} ranks"
            )
        return [count * row_size for count in given]
