"""The parts of torch that have no public equivalent."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The method in which GradScaler reads an optimizer's gradients.
UNSCALE = "_unscale_grads_"

_NEEDED = (
    "autograd.Variable._execution_engine.queue_callback",
    "_C._current_autograd_node",
    "_C._storage_Use_Count",
    "UntypedStorage._cdata",
    "Tensor._version",
    f"amp.GradScaler.{UNSCALE}",
)


def require() -> None:
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            raise ImportError(
                f"DistributedOptimizer needs torch.{name}, which torch {torch.__version__} lacks; "
                "upgrade hvdlib, or use torch 2.3 to 2.13"
            ) from None


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it when the current backward pass ends, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enclosing_node() -> Any:
    """In such a callback: the node of another pass within which this one ran, or None."""
    return torch._C._current_autograd_node()


def owns_memory(tensor: Tensor) -> bool:
    """Whether no other tensor or array can see what is written to this one."""
    storage = tensor.untyped_storage()
    # The tensor is one user, and `storage` the other. Borrowed memory cannot be resized.
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2


def forget_unscaling(scaler: Any, optimizer: object) -> None:
    """After a step that failed, a GradScaler would take the next gradients for unscaled already."""
    scaler._per_optimizer_states.pop(id(optimizer), None)


def storage_users(tensor: Tensor) -> tuple[int, int]:
    """What identifies a dense tensor's storage, and how many tensors use that."""
    storage = tensor.untyped_storage()
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1
