"""Weights each rank's loss by its fraction of the samples, in Keras's own train step.

The mean of the ranks' gradients is then the gradient of the joined batch, also where their batches
differ in size. A program that computes or weights the loss itself may have scaled it already, so
then this is left out.

Keras takes the mean of a masked loss over its valid entries. Such a loss gets a second weight: the
rank's fraction of those entries, relative to its fraction of the samples.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hvdlib._core.dispatch import Average
from hvdlib._core.process_set import ProcessSet
from hvdlib.keras import _patches
from hvdlib.keras._backends.protocol import Backend
from hvdlib.keras._backends.selection import backend_of
from hvdlib.keras._optimizer.step import distribution_of
from hvdlib.keras._optimizer_state import unwrapped
from hvdlib.keras._version import keras_of

# Without sample weights, each of these is the mean over the valid entries.
_MEANS = ("auto", "sum_over_batch_size", "mean", "mean_with_sample_weight")


@functools.cache
def weigh_losses(library: Any) -> None:
    _patches.patch_training_loss(library, _weighted_loss)
    _patches.patch_losses(library, _call_loss, functools.partial(_reduce_entries, library))


def _weighted_loss(compute: Callable[[], Any], model: Any, outputs: Any, sample_weight: Any) -> Any:
    distribution = distribution_of(unwrapped(getattr(model, "optimizer", None)))
    if distribution is None or distribution.options.op != Average:
        return compute()
    backend, process_set = backend_of(keras_of(model)), distribution.options.process_set
    if not backend.outside_compiler(_has_keras_step)(model):
        return compute()
    loss = backend.outside_compiler(_with_masks_weighted)(backend, process_set, compute)
    output = next((each for each in backend.flatten(outputs) if each is not None), None)
    if loss is None or output is None or not backend.has_rows(output):
        return loss
    if sample_weight is not None or not backend.outside_compiler(_is_keras_mean)(model):
        return loss
    return backend.weigh_gradient(loss, output, process_set)


def _has_keras_step(model: Any) -> bool:
    base = keras_of(model).Model
    return all(getattr(type(model), m) is getattr(base, m) for m in ("train_step", "compute_loss"))


def _is_keras_mean(model: Any) -> bool:
    """Whether the loss is known to be a mean over the batch."""
    if not _patches.has_unweighted_loss(model):
        return False
    losses = [loss for loss in backend_of(keras_of(model)).flatten(model.loss) if loss is not None]
    return bool(losses) and all(map(_is_built_in_mean, losses))


def _is_built_in_mean(loss: Any) -> bool:
    if isinstance(loss, str):
        return True
    module = getattr(getattr(loss, "fn", loss), "__module__", "")
    is_mean = getattr(loss, "reduction", "auto") in _MEANS
    return is_mean and module.partition(".")[0] in ("keras", "tf_keras")


@dataclass
class _Step:
    """A train step, while it computes its loss."""

    backend: Backend
    process_set: ProcessSet
    weighted: int = 0
    depth: int = 0  # A loss may call others, but need not do so on all ranks.
    mask: Any = None


# By thread.
_steps: dict[int, _Step] = {}


def _current() -> _Step | None:
    """While there is none, torch.compile sees through this, unlike through a `ContextVar`."""
    return _steps.get(threading.get_ident()) if _steps else None


def _with_masks_weighted(
    backend: Backend, process_set: ProcessSet, compute_loss: Callable[[], Any]
) -> Any:
    _steps[threading.get_ident()] = _Step(backend, process_set)
    try:
        return compute_loss()
    finally:
        _steps.pop(threading.get_ident(), None)


def _reduce_entries(
    library: Any,
    plain: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Within a loss, this notes the mask of its entries."""
    result = plain(values, sample_weight, mask, *args, **kwargs)
    if (step := _current()) is None:
        return result
    # A function that returns one number has taken a mean of its own.
    is_mean = step.backend.has_rows(values) and (
        sample_weight is None or kwargs.get("reduction") != "mean_with_sample_weight"
    )
    step.mask = step.backend.valid_entries(values, mask) if is_mean else None
    if library.__name__ == "tf_keras" and mask is not None:
        # These are weights, and NaN if nothing is valid. Other ranks may have valid entries.
        return step.backend.where(library.backend.any(mask), result, 0)
    return result


def _call_loss(plain: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
    if (step := _current()) is None:
        return plain(loss, *args, **kwargs)
    step.depth += 1
    value = plain(loss, *args, **kwargs)
    step.depth -= 1
    if step.depth or step.mask is None or loss.reduction not in _MEANS:
        return value
    step.weighted += 1
    name = f"valid entries of loss {step.weighted}"
    return step.backend.weigh_by_entries(value, step.mask, step.process_set, name)
