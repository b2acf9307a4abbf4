"""Every private API of torch.distributed that the backend uses. docs/distributed.md lists them."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store as Store
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed import distributed_c10d

from _hvdbase.torch_backend import NAME

T = TypeVar("T")

_C: Any = torch._C
_python: Any = distributed_c10d
native: Any = _C._distributed_c10d  # has the classes of stores, and of the calls' options

_TORCH = os.path.dirname(torch.__file__)
_MACHINERY = tuple(
    os.path.join(_TORCH, part, "") for part in ("distributed", "nn/parallel", "autograd")
)
_ENTRIES = tuple(
    os.path.join(_TORCH, "distributed", part)
    for part in ("distributed_c10d.py", "c10d_logger.py", "elastic")
)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _locals_of(name: str) -> dict[str, Any]:
    """Of the innermost running call of this function of torch's; empty if there is none."""
    for frame in frames():
        if frame.f_code.co_name == name and frame.f_globals is vars(distributed_c10d):
            return frame.f_locals
    return {}


def is_machinery(frame: FrameType) -> bool:
    """Whether it is torch's code that communicates by itself, as DDP does."""
    path = frame.f_code.co_filename
    return path.startswith(_MACHINERY) and not path.startswith(_ENTRIES)


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
graphs_may_wait: Callable[[], bool] = native._allow_inflight_collective_as_graph_input


def is_in_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def let_graphs_wait(work: dist.Work, tensors: list[Tensor]) -> None:
    """Until `wait_as_graph` is called for them."""
    for tensor in tensors:
        native._register_work(tensor, work)


def wait_as_graph(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        torch.ops._c10d_functional.wait_tensor(tensor)


_works_of_reducers: weakref.WeakKeyDictionary[object, dist.Work] = weakref.WeakKeyDictionary()


def keep_for_reducer(work: dist.Work) -> None:
    """Under Join, DDP gives its reducer a Work and drops the Python object. C++ would then wait
    for ever in the base class."""
    callers = itertools.dropwhile(lambda frame: frame.f_code.co_name != "all_reduce", frames())
    for frame in itertools.islice(callers, 4):
        if frame.f_code.co_name == "notify_join_context":
            joinable = frame.f_locals.get("joinable")
            if isinstance(joinable, torch.nn.parallel.DistributedDataParallel):
                _works_of_reducers[joinable] = work


def start_coalescing(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._start_coalescing(device)


def end_coalescing(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._end_coalescing(device)


def typed_future(tensors: list[Tensor]) -> Any:
    """A complete one, which C++ sees as a list of tensors and not as a Python object."""
    return _C.fork(lambda: tensors)


def fail_future(future: Any, error: Exception) -> None:
    """A traceback on the future's own error would hold the future, in a cycle through C++."""
    error.__context__ = None
    future._set_unwrap_func(_raise_copy)
    future.set_result(error.with_traceback(None))


def _raise_copy(error: Exception) -> NoReturn:
    raise copy.copy(error)


def is_fake(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def awaited(tensor: Tensor) -> Tensor:
    """The result of a functional collective is a wrapper until it has been waited for."""
    wait = getattr(tensor, "trigger_wait", None)
    return tensor if wait is None else wait()


def never_compiled(kind: type[T]) -> type[T]:
    """After a graph break, torch.compile would take each method for a function of the program's."""
    evaluation = _C._dynamo.eval_frame
    skip = evaluation._FrameAction.SKIP
    for _, method in inspect.getmembers(kind, inspect.isfunction):
        evaluation.set_code_exec_strategy(
            method.__code__, evaluation._FrameExecStrategy(skip, skip)
        )
    return kind


def is_registered(group: dist.ProcessGroup) -> bool:
    """Whether torch has finished making the group, and has not destroyed it."""
    return group in _python._world.pg_map


def other_backends() -> tuple[list[str], dict[str, dist.ProcessGroup]]:
    """While torch makes a group such as "cpu:hvdlib,cuda:nccl": hvdlib's devices, and a group for
    each other device.

    torch makes no further backend once one is a whole ProcessGroup, and drops those before it. Nor
    does it say which they are, so this reads its variables.
    """
    making = _locals_of("_new_process_group_helper")
    backends = making["backend_config"].get_device_backend_map()
    own = [device for device, backend in backends.items() if backend == NAME]
    others = [device for device in backends if device not in own]
    if not torch.cuda.device_count():  # or torch would put tensors of its own on a GPU
        dist.Backend.backend_capability[NAME] = ["cpu"]
        own = [device for device in own if device != "cuda"] or own
    made = {device.type for device in making["pg"]._device_types}
    groups = dict.fromkeys((device for device in others if device in made), making["pg"])
    if later := [device for device in others if device not in made]:
        name = f"{making['group_name']}/beside {NAME}"
        group, _ = _python._new_process_group_helper(
            *(making[key] for key in ("group_size", "group_rank", "global_ranks_in_group")),
            ",".join(f"{device}:{backends[device]}" for device in later),
            making["store"],
            name,
            **{
                key: making[key]
                for key in ("backend_options", "timeout", "device_id", "group_desc")
            },
        )
        _forget(group, name)
        groups |= dict.fromkeys(later, group)
    return own, groups


def _forget(group: dist.ProcessGroup, name: str) -> None:
    world = _python._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        del table[group]
    for tagged in world.tags_to_pg.values():
        tagged[:] = [other for other in tagged if other is not group]
    world.tags_to_pg.pop(f"ptd:{name}", None)
    native._unregister_process_group(name)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return dist.ProcessGroup._get_backend(group, device)


def adopt_backend(group: dist.ProcessGroup, device: str, other: dist.ProcessGroup) -> None:
    """For the calls that torch's C++ code makes past a Python subclass."""
    backend = backend_of(other, torch.device(device))
    kind = dist.Backend.backend_type_map.get(backend.name(), dist.ProcessGroup.BackendType.CUSTOM)
    group._register_backend(torch.device(device), kind, backend)


def as_in_batch(other: dist.ProcessGroup, device: torch.device, start: Callable[[], Any]) -> Any:
    """Starts a message on another backend. An older `batch_isend_irecv` coalesces its messages
    only for torch's own class of group, and without that NCCL's would deadlock."""
    batch = _locals_of("batch_isend_irecv")
    if "reqs" not in batch or not backend_of(other, device).supports_coalescing:
        return start()
    started = batch["reqs"]
    if not started:
        other._start_coalescing(device)
    start()
    if len(started) + 1 < len(batch["p2p_op_list"]):
        return True  # holds a place in the list
    started.clear()
    return other._end_coalescing(device)


def _all_gather_out(group: Any, tensor: Tensor, size: int, *, out: Tensor) -> Tensor:
    native._register_work(out, group.all_gather_single(out, tensor.contiguous()))
    return out


def _batch_messages(
    group: Any, calls: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    results = []
    for call, peer, tag, tensor in zip(calls, peers, tags, tensors, strict=True):
        start = {"isend": group.send, "irecv": group.recv}[call]
        results.append(tensor.new_empty(0) if call == "isend" else tensor)
        native._register_work(results[-1], start([tensor], peer, tag))
    return results


@functools.cache
def route_functional_calls(own_class: type) -> object:
    """These functional collectives call C++ methods that a Python subclass cannot override. Other
    groups keep torch's kernels. The new ones last as long as the result does."""
    library: Any = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]

    def route(
        operator: Any, own: Callable[..., Any], device: str, *args: Any, **kwargs: Any
    ) -> Any:
        *others, group = args
        group = native._resolve_process_group(group) if isinstance(group, str) else group
        if isinstance(group, own_class) and group._get_backend(torch.device(device)) is group:  # type: ignore[attr-defined]
            return own(group, *others, **kwargs)
        return operator._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    kernels: dict[str, Callable[..., Any]] = {
        "all_gather_into_tensor_out": _all_gather_out,
        "batch_p2p_ops": _batch_messages,
    }
    for name, own in kernels.items():
        if operator := getattr(torch.ops._c10d_functional, name, None):
            for device in ("cpu", "cuda"):
                kernel = functools.partial(route, operator.default, own, device)
                library.impl(name, kernel, device.upper())
    return library
