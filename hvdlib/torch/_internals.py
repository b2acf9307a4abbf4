"""Every private API of torch that hvdlib uses, and every patch that it makes.

docs/training.md lists them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "hvdlib.torch needs PyTorch: pip install torch", name="torch"
    ) from None

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
    raise ImportError(
        f"hvdlib.torch needs PyTorch 2.8 or later, not {torch.__version__}: "
        "pip install 'torch>=2.8'"
    )

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvdlib import _native
from hvdlib._core.handles import finish_followed

_NEEDED = (
    "autograd.Variable._execution_engine.queue_callback",
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._is_cow_tensor",
    "_C._storage_address",
    "_C._storage_Use_Count",
    "_C._will_engine_execute_node",
    "_dynamo.compiled_autograd.make_compile_context",
    "_dynamo.compiled_autograd.in_compiled_autograd_region",
    "_foreach_copy_",
    "_lazy_clone",
    "UntypedStorage._cdata",
    "Tensor._use_count",
    "Tensor._version",
    "amp.GradScaler._unscale_grads_",
    "utils.swap_tensors",
)
_C: Any = torch._C

BatchNorm = _BatchNorm
# Of a COO tensor. Unlike the public methods, they do not need it to be coalesced.
sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
sparse_values: Callable[[Tensor], Tensor] = Tensor._values
# An assertion that torch.fx and TorchScript can record.
traceable_assert = torch._assert
# What two public functions call, which take several times as long. The second takes a tuple.
from_capsule = getattr(_C, "_from_dlpack", torch.utils.dlpack.from_dlpack)
increment_versions = getattr(_C, "_increment_version", torch.autograd.graph.increment_version)
# The same for torch.jit.is_tracing. The fast path also reads forward_ad._current_level.
is_tracing = _C._is_tracing
# torch.compile's wrapper holds a module under this name.
COMPILED_CHILD = "_orig_mod"
# A module's tables of members.
_MEMBERS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")

# Called with the scaler and the optimizer, before a GradScaler looks for overflows.
on_unscale: list[Callable[[Any, Any], None]] = []
# Called with each tensor that swap_tensors has given other contents, which have no hooks.
on_swap: list[Callable[[Tensor], None]] = []
# Called with a module, after its zero_grad().
on_zero_grad: list[Callable[[nn.Module], None]] = []


def require() -> None:
    """For `DistributedOptimizer`, which also needs the patches."""
    importlib.import_module("torch._dynamo")  # as making an optimizer has done already
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            raise ImportError(
                f"DistributedOptimizer needs torch.{name}, which torch {torch.__version__} lacks; "
                "upgrade hvdlib, or use a release of torch that it supports"
            ) from None
    _native.set_torch_internals(
        tensor_type=Tensor,
        strided=torch.strided,
        lazy_clone=torch._lazy_clone,
        is_copy_on_write=_C._is_cow_tensor,
        storage_address=_C._storage_address,
        storage_use_count=_C._storage_Use_Count,
    )
    _patch()


@functools.cache
def _patch() -> None:
    """torch has no hooks for these."""
    scaler: Any = torch.amp.GradScaler
    module: Any = torch.nn.Module
    unscale, swap, zero_grad = scaler._unscale_grads_, torch.utils.swap_tensors, module.zero_grad

    @functools.wraps(unscale)
    def announced_unscale(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for callback in on_unscale:
            callback(self, optimizer)
        return unscale(self, optimizer, *args, **kwargs)

    @functools.wraps(swap)
    def announced_swap(t1: Tensor, t2: Tensor) -> None:
        swap(t1, t2)  # type: ignore[no-untyped-call]
        for callback in on_swap:
            callback(t1)
            callback(t2)

    @functools.wraps(zero_grad)
    def announced_zero_grad(self: Any, *args: Any, **kwargs: Any) -> None:
        zero_grad(self, *args, **kwargs)
        for callback in () if torch.compiler.is_compiling() else on_zero_grad:
            callback(self)

    module.zero_grad = announced_zero_grad
    scaler._unscale_grads_, torch.utils.swap_tensors = announced_unscale, announced_swap
    _patch_compiled_autograd()


class _CompiledPass(threading.local):
    callbacks: list[Callable[[], None]] | None = None  # while one runs


_compiled_pass = _CompiledPass()


def _patch_compiled_autograd() -> None:
    """It never runs the engine's callbacks. It runs each pass within such a context."""
    compiled: Any = torch._dynamo.compiled_autograd
    make_context = compiled.make_compile_context

    @contextlib.contextmanager
    def with_callbacks(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        _compiled_pass.callbacks = []
        try:
            with context:
                yield
            with torch.no_grad():
                while _compiled_pass.callbacks:
                    _compiled_pass.callbacks.pop(0)()
        finally:
            _compiled_pass.callbacks = None

    @functools.wraps(make_context)
    def announced_context(*args: Any, **kwargs: Any) -> Any:
        context = make_context(*args, **kwargs)
        is_pass = compiled.in_compiled_autograd_region and _compiled_pass.callbacks is None
        return with_callbacks(context) if is_pass else context

    compiled.make_compile_context = announced_context


def observe_training_sync_batch_norm(observer: Callable[[], None]) -> None:
    """Calls it before torch's own SyncBatchNorm runs in training. Other layers pay nothing."""
    forward = nn.SyncBatchNorm.forward

    @functools.wraps(forward)
    def observed(self: nn.SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            observer()
        return forward(self, *args, **kwargs)

    # torch.compile then calls it while tracing, and keeps one graph. This is what
    # torch.compiler.assume_constant_result does, which would import the compiler.
    vars(observer)["_dynamo_marked_constant"] = True
    nn.SyncBatchNorm.forward = observed  # type: ignore[method-assign]


def guard_torch_save() -> None:
    """An operation that fails on a GPU leaves garbage, which must not replace a good checkpoint.

    Programs may hold `torch.save` itself. It looks this check up by name before it opens the file.
    """
    serialization: Any = torch.serialization
    check = serialization._check_save_filelike

    @functools.wraps(check)
    def guarded(*args: Any, **kwargs: Any) -> None:
        check(*args, **kwargs)
        finish_followed()

    serialization._check_save_filelike = guarded


def count_gpus() -> int:
    # torch.cuda.device_count() would ask NVML, and read CUDA_VISIBLE_DEVICES by rules of its own.
    return int(_C._cuda_getDeviceCount()) if torch.cuda.is_available() else 0


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table, in which a child may come twice. Empty while it is half made."""
    children = vars(module).get("_modules")
    return children if isinstance(children, dict) else {}


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def copy_attributes(source: nn.Module, target: nn.Module, without: Iterable[str]) -> None:
    """The two share their tables of hooks, so that the hooks' handles still remove them."""
    left_out = {*without, "_compiled_call_impl"}
    kept = {key: value for key, value in vars(source).items() if key not in left_out}
    vars(target).update(kept, **{key: kept[key].copy() for key in _MEMBERS})
    for hook in target._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            vars(hook)["module"] = weakref.ref(target)


def is_state_dict(value: object) -> bool:
    """Whether a module has made it, unlike a dict of the program's own."""
    return hasattr(value, "_metadata")


def is_extra_state(key: object) -> bool:
    """For a key of a `state_dict`."""
    return str(key).endswith("_extra_state")


def is_packed_weight(key: str) -> bool:
    """The same, for what a quantized layer keeps in a form of its own."""
    return "_packed_params" in key or key.endswith("_packed_weight")


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_native_thread(thread: threading.Thread) -> bool:
    """Whether Python did not start it, as with autograd's threads for GPUs."""
    return isinstance(thread, threading._DummyThread)


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it when the current backward pass ends, unless that raises."""
    if _compiled_pass.callbacks is None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    else:
        _compiled_pass.callbacks.append(callback)


def enclosing_node() -> Any:
    """In such a callback: the node of another pass within which this one ran, or None."""
    return _C._current_autograd_node()


def accumulates() -> bool | None:
    """In a parameter's hook: whether this is backward(), and not autograd.grad(). Compiled
    autograd does not tell."""
    is_compiled = _compiled_pass.callbacks is not None
    return None if is_compiled else _accumulates(_C._current_graph_task_id())


@functools.lru_cache(maxsize=4)
def _accumulates(task: int) -> bool:
    try:
        _C._will_engine_execute_node(_C._current_autograd_node())
    except RuntimeError:  # which it raises for a leaf in autograd.grad()
        return False
    return True


def watch(parameter: Tensor, before: Callable[..., None], after: Callable[..., None]) -> list[Any]:
    """Hooks autograd's addition to `.grad`, also of a frozen parameter, in case it thaws."""
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return []
    trainable, parameter.requires_grad = parameter.requires_grad, True
    handles = [
        parameter.register_hook(before),  # type: ignore[no-untyped-call]
        parameter.register_post_accumulate_grad_hook(after),  # type: ignore[no-untyped-call]
    ]
    parameter.requires_grad = trainable
    return handles


def watch_lazy(parameter: Any, after: Callable[[Tensor], None]) -> Any:
    """Hooks a lazy module's parameter, which refuses all methods until a forward pass makes it."""
    lazy_class, parameter.__class__ = parameter.__class__, torch.nn.Parameter
    trainable, parameter.requires_grad = parameter.requires_grad, True
    handle = parameter.register_post_accumulate_grad_hook(after)
    parameter.requires_grad, parameter.__class__ = trainable, lazy_class
    return handle


def restore_hooks(parameter: Any) -> None:
    """After a swap the Python object still lists its hooks, and assigning installs them again."""
    if parameter._backward_hooks and (parameter.is_floating_point() or parameter.is_complex()):
        parameter._backward_hooks = parameter._backward_hooks
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def identities(tensors: Iterable[Tensor]) -> list[int]:
    """They change if a tensor is replaced or swapped."""
    return list(map(_identity, tensors))


_identity = operator.attrgetter("_cdata")


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def write_count(tensor: Tensor) -> tuple[int, int]:
    """What identifies it, and how many writes to it torch has counted."""
    return tensor._cdata, 0 if tensor.is_inference() else tensor._version


def stream_on(index: int) -> torch.cuda.Stream:
    """The current stream of that GPU, always as the same object. The public call makes a new one,
    which is slow for a hook on every gradient."""
    key = index, _C._cuda_getCurrentRawStream(index)
    if (stream := _streams.get(key)) is None:
        stream = _streams[key] = torch.cuda.current_stream(index)
    return stream


_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def storage_users(tensor: Tensor) -> tuple[int, int]:
    """What identifies a dense tensor's storage, and how many tensors use that."""
    storage = tensor.untyped_storage()
    return storage._cdata, _C._storage_Use_Count(storage._cdata) - 1


def is_shared(gradient: Tensor) -> bool:
    """Whether it has users besides Python and one parameter, such as a second parameter."""
    return bool(gradient._use_count() > 2)  # type: ignore[attr-defined]


def scale_of(scaler: Any) -> Any:
    """As `get_scale()`, but a tensor stays one, since reading it may wait for a GPU."""
    scale = scaler._scale if scaler.is_enabled() else None
    return scaler.get_scale() if scale is None else scale


def forget_unscaling(scaler: Any) -> None:
    scaler._per_optimizer_states.clear()


def forget_fused_scale(optimizer: object) -> None:
    """GradScaler sets these on a fused optimizer for one step, and leaves them if that raises."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def note_stepped(optimizer: object) -> None:
    """Or else its scheduler warns of a missed step."""
    vars(optimizer)["_opt_called"] = True


def exempt_from_step_hooks(step: Callable[..., Any]) -> None:
    """torch wraps each class's `step` in the step hooks, unless it is told that it has."""
    vars(step)["hooked"] = True
