"""Every private API of torch that the checker uses. It imports torch only when called."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

MODULE = "torch.distributed.distributed_c10d"


def around_creation(
    c10d: ModuleType, wrap: Callable[[Mapping[str, Any], Callable[[], Any]], Any]
) -> None:
    """Have `wrap(arguments, create)` make each group. `create` gives the group and its store."""
    create = c10d._new_process_group_helper
    signature = inspect.signature(create)

    @functools.wraps(create)
    def checked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        arguments = signature.bind(*args, **kwargs).arguments
        return wrap(arguments, functools.partial(create, *args, **kwargs))

    vars(c10d)["_new_process_group_helper"] = checked


def before_init(c10d: ModuleType, prepare: Callable[[], None]) -> None:
    init = c10d.init_process_group

    @functools.wraps(init)
    def checked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        prepare()
        return init(*args, **kwargs)

    for module in (c10d, sys.modules["torch.distributed"]):
        vars(module)["init_process_group"] = checked


def name_groups_from(number: int) -> None:
    """torch names groups by a count, which must be equal on all ranks."""
    sys.modules[MODULE]._world.group_count = number


def gloo_counter(group: Any) -> Callable[[], int] | None:
    """If its CPU tensors go to Gloo, what counts its calls, those of C++ code too."""
    import torch

    if (cpu := torch.device("cpu")) not in group._device_types:
        return None
    backend = group._get_backend(cpu)
    is_gloo = type(backend).__name__.endswith("Gloo")
    return backend._get_sequence_number_for_group if is_gloo else None


def version(tensor: Any) -> int | None:
    """A number that each change in place increases; shared with the tensor's views."""
    try:
        return int(tensor._version)
    except RuntimeError:  # It was made in inference mode.
        return None


def never_compiled(function: Callable[..., Any]) -> None:
    """After a graph break, torch.compile would take it for a function of the program's."""
    import torch

    evaluation = torch._C._dynamo.eval_frame
    if hasattr(evaluation, "set_code_exec_strategy"):  # From torch 2.7.
        skip = evaluation._FrameAction.SKIP
        evaluation.set_code_exec_strategy(
            function.__code__, evaluation._FrameExecStrategy(skip, skip)
        )


def graphs_may_wait() -> bool:
    """Whether `wait_tensor` can complete an eager call, with no use of its work."""
    bindings = sys.modules["torch._C._distributed_c10d"]
    return bool(bindings._allow_inflight_collective_as_graph_input())


def has_dispatch_mode() -> bool:
    import torch

    return bool(torch._C._len_torch_dispatch_stack())


def reduce_scatter_single(group: Any) -> Callable[..., Any]:
    method: Callable[..., Any] = group._reduce_scatter_base
    return method


def source_rank(work: Any) -> int:
    return int(work._source_rank())


def options(collective: str) -> Any:
    import torch

    return getattr(torch._C._distributed_c10d, f"{collective}Options")()
