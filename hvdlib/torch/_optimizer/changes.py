"""Tells whether a gradient has been written, by whatever means.

A version counter does not see writes through `.data` or NumPy. So a large gradient on the CPU is
marked copy-on-write, which any write undoes and which costs nothing until then. Of the others, all
bytes go into a checksum.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdlib._native import ChangeDetector, owns_memory
from hvdlib.torch import _internals
from hvdlib.torch._checksums import checksums
from hvdlib.torch._internals import sparse_indices, sparse_values

# Below this a checksum costs less than the mark.
MARK_BYTES = 32 << 10


def detect_changes(gradient: Tensor) -> ChangeDetector:
    is_large = gradient.numel() * gradient.itemsize >= MARK_BYTES
    return ChangeDetector(gradient, is_large and _is_sole(gradient))


def is_plain(gradient: Tensor) -> bool:
    return (
        type(gradient) is Tensor
        and gradient.layout is torch.strided
        and not (gradient.requires_grad or gradient.is_conj() or gradient.is_neg())
    )


def _is_sole(gradient: Tensor) -> bool:
    """False if another tensor or library may write it behind torch's back."""
    is_usual = gradient.is_cpu and is_plain(gradient)
    return is_usual and not _internals.is_shared(gradient) and owns_memory(gradient)


def gradient_checksums(gradients: Sequence[tuple[Tensor, tuple[int, ...]]]) -> list[int]:
    """Takes each gradient with the strides in which all ranks lay it out."""
    parts = [_parts(gradient, strides) for gradient, strides in gradients]
    sums = iter(checksums([tensor for group in parts for tensor in group]))
    return [next(sums) if len(p) == 1 else abs(hash((next(sums), next(sums)))) for p in parts]


def _parts(gradient: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, ...]:
    if not gradient.is_sparse:
        return (laid_out(gradient, strides),)
    gradient = gradient.detach()
    return sparse_indices(gradient).contiguous(), sparse_values(gradient).contiguous()


def laid_out(gradient: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Itself, or a plain copy with these strides."""
    if is_plain(gradient) and gradient.stride() == strides:
        return gradient
    dense = torch.empty_strided(
        gradient.shape, strides, dtype=gradient.dtype, device=gradient.device
    )
    return dense.copy_(gradient.detach().to_dense())


def is_dense_on_gpu(gradient: Tensor) -> bool:
    return gradient.is_cuda and gradient.layout is torch.strided and gradient.numel() > 0


def is_zero(gradient: Tensor) -> bool:
    return are_zero([gradient])[0]


def are_zero(gradients: Sequence[Tensor]) -> list[bool]:
    """All that lie on a GPU share one wait."""
    answers, on_gpu = [], {}
    for index, gradient in enumerate(gradients):
        values = (
            sparse_values(gradient.detach()) if gradient.is_sparse else gradient.detach().to_dense()
        )
        answers.append(values.numel() == 0)
        # On the CPU, the first element spares most of them the rest.
        if not answers[-1] and not (values.is_cpu and values.as_strided((), ()).item()):
            real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            nonzero = torch.stack(torch.aminmax(real)).any()
            if nonzero.is_cpu:
                answers[-1] = not nonzero
            else:
                on_gpu[index] = nonzero
    if on_gpu:
        for index, nonzero in zip(on_gpu, torch.stack(list(on_gpu.values())).tolist(), strict=True):
            answers[index] = not nonzero
    return answers
