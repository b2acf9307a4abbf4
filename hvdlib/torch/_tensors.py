"""How torch tensors reach the engine, in order with the work on their CUDA streams."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
import typing_extensions
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from hvdlib import _native
from hvdlib._core import arrays
from hvdlib._core.arrays import Array, Layout
from hvdlib._core.warnings import add_library
from hvdlib._native import Session
from hvdlib.torch import _internals

add_library(torch.__file__)
# torch's context managers and deprecated functions call through these.
for _wrapper in (contextlib.ExitStack.close, typing_extensions.deprecated.__call__):
    add_library(_wrapper.__code__.co_filename)

F = TypeVar("F", bound=Callable[..., Any])

DTYPES = frozenset(
    getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
    if hasattr(torch, name)
)


class TorchTensors:
    """Must have no attributes: every pickled collective holds an instance, stored without any."""

    def prepare(
        self, tensor: Any, in_place: bool, blocking: bool, session: Session
    ) -> tuple[Tensor, object, Layout | None]:
        if PLAIN_TENSORS.is_plain(tensor) or _is_usable_in_place(tensor):
            # An alias keeps the storage alive even if the program rebinds tensor.data.
            prepared = tensor if blocking else tensor.detach()
            return prepared, native_form(prepared, blocking), None
        layout = self.layout(tensor)
        session.check_memory(layout, in_place)
        prepared = tensor.detach().resolve_conj().resolve_neg().contiguous()
        return prepared, native_form(prepared, blocking), layout

    def on_host(self, prepared: Tensor) -> tuple[Tensor, object]:
        copy = prepared.detach().cpu()
        return copy, native_form(copy)

    def check_output(self, out: Any, tensor: Any) -> None:
        if not isinstance(out, Tensor):
            raise ValueError(f"out must be a torch tensor, not {type(out)}")
        refuse_unsupported(out)
        if torch.is_grad_enabled() and (out.requires_grad or needs_gradient(tensor)):
            raise RuntimeError(
                "a collective with out= does not support automatic differentiation, but "
                f"{'out' if out.requires_grad else 'the tensor'} requires grad; drop out=, "
                "or call it under torch.no_grad()"
            )

    def layout(self, tensor: Any) -> Layout | None:
        try:
            refuse_unsupported(tensor)
        except ValueError:
            return None
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return Layout(tensor.data_ptr(), size, tensor.shape, strides, tensor.detach())

    def write_back(self, tensor: Tensor, prepared: Tensor) -> None:
        copied = prepared is not tensor and prepared.data_ptr() != tensor.data_ptr()
        # The shapes differ only if the program has rebound tensor.data meanwhile.
        if copied and prepared.shape == tensor.shape:
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(prepared)
            wait_for_stream(tensor)  # also because `prepared` may belong to another stream
        else:
            _internals.increment_versions((tensor,))

    def complete(self, result: object) -> None:
        if isinstance(result, Tensor):
            wait_for_stream(result)

    def empty(self, like: Tensor, shape: Sequence[int]) -> tuple[Tensor, object]:
        tensor = torch.empty(shape, dtype=like.dtype, device=like.device)
        return tensor, native_form(tensor)

    def adopt(self, native: Any) -> Tensor:
        return native if isinstance(native, Tensor) else from_dlpack(native)

    def from_counts(self, counts: list[int]) -> Tensor:
        dtype = torch.int32 if max(counts) < 2**31 else torch.int64
        return torch.tensor(counts, dtype=dtype, device="cpu")


def current_stream(tensor: Tensor) -> torch.cuda.Stream:
    return _internals.stream_on(tensor.get_device())


def wait_for_stream(result: Tensor) -> None:
    """Waits for a GPU result that the current stream makes, so that any stream may read it."""
    if result.is_cuda:
        current_stream(result).synchronize()


def follow_stream(producer: torch.cuda.Stream, tensor: Tensor) -> None:
    """Lets the current stream use a tensor that `producer` is still computing."""
    stream = current_stream(tensor)
    if stream != producer:
        stream.wait_stream(producer)
        if not tensor.is_sparse:
            tensor.record_stream(stream)


def needs_gradient(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad


def plain_tensors() -> _native.PlainTensors:
    """For the fast path. Older releases of torch lack DLPack's C exchange API."""
    return _native.plain_torch_tensors(
        tensor_type=Tensor,
        parameter_type=torch.nn.Parameter,
        exchange=getattr(Tensor, "__dlpack_c_exchange_api__", None),
        to_dlpack=to_dlpack,
        from_dlpack=_internals.from_capsule,
        empty_like=torch.empty_like,
        is_grad_enabled=torch.is_grad_enabled,
        is_tracing=_internals.is_tracing,
        forward_ad=forward_ad,
        increment_versions=_internals.increment_versions,
        write_back=TorchTensors().write_back,
    )


PLAIN_TENSORS = plain_tensors()


def native_form(tensor: Tensor, blocking: bool = True) -> object:
    capsule = to_dlpack(tensor)
    if tensor.is_cpu:
        return capsule
    stream = current_stream(tensor)
    return capsule, stream.cuda_stream, tensor, functools.partial(_empty_for, stream, blocking)


def _empty_for(
    stream: torch.cuda.Stream, blocking: bool, like: Tensor, shape: Sequence[int]
) -> tuple[Tensor, object]:
    """Any thread may call it, in whatever mode. A stream's memory is free only after all that is
    queued on it, which after an asynchronous call is more than the collective should wait for."""
    owner = stream if blocking else side_stream(like.device, "results")
    with torch.cuda.stream(owner), torch.inference_mode(False):
        tensor, native = TorchTensors().empty(like, shape)
    if not blocking:
        tensor.record_stream(stream)
    return tensor, native


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for each `purpose`, from the pool that programs use least."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def refuse_unsupported(tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a torch tensor, not {type(tensor)}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"only CPU and CUDA tensors are supported, and this one is on {tensor.device}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise ValueError(
            f"expected a dense tensor, not a {kind} one; sparse_allreduce_async takes sparse COO"
        )
    if tensor.dtype not in DTYPES:
        supported = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in DTYPES))
        raise ValueError(f"dtype {tensor.dtype} is not supported; use one of {supported}")
    if type(tensor) is not Tensor and not has_memory(tensor):
        raise ValueError(f"a {type(tensor).__name__} has no memory of its own to communicate")


def _is_usable_in_place(tensor: Any) -> bool:
    """Raises for one that not even a copy would make usable."""
    refuse_unsupported(tensor)
    _refuse_unseen_use(tensor)
    if tensor.data_ptr() == tensor.storage_offset() * tensor.element_size() and tensor.numel():
        raise ValueError("the tensor has no memory, as after its storage was resized to 0")
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _refuse_unseen_use(tensor: Tensor) -> None:
    """The engine works behind torch's back, so these would give wrong values in silence."""
    if _internals.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record a collective; call it outside the trace")
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise NotImplementedError(
            "collectives do not support forward-mode autograd; reduce the primal and the tangent "
            "separately"
        )


def has_memory(tensor: Tensor) -> bool:
    """False for lazy parameters, fake tensors and wrappers such as DTensor."""
    dispatch: Any = type(tensor).__torch_dispatch__
    return dispatch is Tensor.__torch_dispatch__ and not is_lazy(tensor)


def describe(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    """What must be equal on all ranks."""
    return f"{dtype or tensor.dtype} {list(tensor.shape)}{' on the GPU' if tensor.is_cuda else ''}"


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, UninitializedParameter | UninitializedBuffer)


def untraced(function: F) -> F:
    """Keeps torch.compile out of it. This imports the compiler, so call it only when compiling."""
    return cast(F, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def uncompiled(function: F) -> F:
    """The same as a decorator, which does not import the compiler."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (untraced(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(F, call)


def shared_bytes(count: int) -> Array:
    return arrays.empty(count, np.uint8)


def empty(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialised CPU tensor in shared memory.

    If the input and output of an allreduce are such tensors on every rank, the ranks of a host
    reduce them without a copy. The call is local, and the tensor outlives `shutdown`. A forked
    child shares it with its parent, as described in `hvdlib.empty`.

    Args:
        dtype: Any dtype that the collectives support. The default is torch's default dtype.
    """
    sizes = [operator.index(size) for size in (shape if isinstance(shape, Sequence) else [shape])]
    if min(sizes, default=0) < 0:
        raise ValueError(f"a shape has no negative sizes: {shape}")
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in DTYPES:
        raise ValueError(f"dtype {dtype!r} is not supported")
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype, device="cpu")
    memory = shared_bytes(math.prod(sizes) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).view(sizes).detach()
