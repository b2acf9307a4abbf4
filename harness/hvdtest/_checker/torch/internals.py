"""Every private API of torch that the checker uses. It imports torch only when called."""

from __future__ import annotations

import functools
import inspect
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


def is_gloo(group: Any) -> bool:
    """Whether its CPU tensors go to Gloo, which counts the collectives of C++ code too."""
    cpu = _cpu()
    return cpu in group._device_types and type(group._get_backend(cpu)).__name__.endswith("Gloo")


def count_calls(group: Any) -> int:
    """Of a group for which `is_gloo` holds."""
    count: int = group._get_backend(_cpu())._get_sequence_number_for_group()
    return count


@functools.cache
def _cpu() -> Any:
    import torch

    return torch.device("cpu")


def version(tensor: Any) -> int | None:
    """A number that each change in place increases; shared with the tensor's views."""
    return None if tensor.is_inference() else int(tensor._version)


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
    import torch

    return bool(torch._C._distributed_c10d._allow_inflight_collective_as_graph_input())


def has_dispatch_mode() -> bool:
    import torch

    return bool(torch._C._len_torch_dispatch_stack())


def source_rank(work: Any) -> int:
    return int(work._source_rank())


def options(collective: str) -> Any:
    import torch

    return getattr(torch._C._distributed_c10d, f"{collective}Options")()
