"""Weights a masked loss by the rank's share of the valid entries, over which Keras takes its mean.

The weight is relative to the rank's share of the samples, which `_shares` or the program applies to
the whole loss.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hvdlib._core.process_set import ProcessSet
from hvdlib.keras._version import backend_of, private

# Without sample weights, each of these is the mean over the valid entries.
MEANS = ("auto", "sum_over_batch_size", "mean", "mean_with_sample_weight")
# The function that is given a loss's entries and their final mask.
_REDUCERS = {
    "keras": ("keras.src.losses.loss", "reduce_weighted_values"),
    "tf_keras": ("tf_keras.src.utils.losses_utils", "apply_valid_mask"),
}


@dataclass
class _Step:
    process_set: ProcessSet
    weighted: int = 0
    depth: int = 0  # A loss may call others, but need not do so on all ranks.
    mask: Any = None


# By thread, while a train step computes its loss.
_steps: dict[int, _Step] = {}


def _current() -> _Step | None:
    """While there is none, torch.compile sees through this, unlike through a `ContextVar`."""
    return _steps.get(threading.get_ident()) if _steps else None


def weighing_masks(process_set: ProcessSet, compute_loss: Callable[[], Any]) -> Any:
    _steps[threading.get_ident()] = _Step(process_set)
    try:
        return compute_loss()
    finally:
        _steps.pop(threading.get_ident(), None)


def patch_losses(library: Any) -> None:
    path, name = _REDUCERS[library.__name__]
    module, backend = importlib.import_module(path), backend_of(library)
    plain_reduce, plain_call = private(module, name, library), library.losses.Loss.__call__

    @functools.wraps(plain_reduce)
    def reduce(
        values: Any, sample_weight: Any = None, mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        result = plain_reduce(values, sample_weight, mask, *args, **kwargs)
        if (step := _current()) is None:
            return result
        # A function that returns one number has taken a mean of its own.
        is_mean = backend.has_rows(values) and (
            sample_weight is None or kwargs.get("reduction") != "mean_with_sample_weight"
        )
        step.mask = backend.valid_entries(values, mask) if is_mean else None
        if library.__name__ == "tf_keras" and mask is not None:
            # These are weights, and NaN if nothing is valid. Other ranks may have valid entries.
            return backend.where(library.backend.any(mask), result, 0)
        return result

    @functools.wraps(plain_call)
    def call(loss: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := _current()) is None:
            return plain_call(loss, *args, **kwargs)
        step.depth += 1
        value = plain_call(loss, *args, **kwargs)
        step.depth -= 1
        if step.depth or step.mask is None or loss.reduction not in MEANS:
            return value
        step.weighted += 1
        name = f"valid entries of loss {step.weighted}"
        return backend.weigh_by_entries(value, step.mask, step.process_set, name)

    vars(call)["autograph_info__"] = vars(reduce)["autograph_info__"] = None
    setattr(module, name, reduce)
    library.losses.Loss.__call__ = call
