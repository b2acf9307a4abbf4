"""Weights each rank's loss by its share of the samples, in Keras's own train step.

The mean of the ranks' gradients is then the gradient of the joined batch, also where their batches
differ in size. A program that has a hand in the loss may have scaled it already, and is left alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hvdlib._core.dispatch import Average
from hvdlib.keras._masked_losses import MEANS, patch_losses, weighing_masks
from hvdlib.keras._optimizer.step import distribution_of
from hvdlib.keras._optimizer_kinds import unwrapped
from hvdlib.keras._version import backend_of, is_tf_keras, keras_of, private


@functools.cache
def weigh_losses(library: Any) -> None:
    patch_losses(library)
    if library.__name__ == "tf_keras":
        _patch_train_step(library.Model)
    else:
        _patch_compute_loss(library)


def _patch_compute_loss(library: Any) -> None:
    plain = private(library.Model, "_compute_loss", library)

    @functools.wraps(plain)
    def compute_loss(
        model: Any,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        compute = functools.partial(plain, model, x, y, y_pred, sample_weight, training)
        return _weighted(model, compute, y_pred, sample_weight) if training else compute()

    vars(compute_loss)["autograph_info__"] = None
    library.Model._compute_loss = compute_loss


def _patch_train_step(cls: Any) -> None:
    """tf-keras has only the public `compute_loss`, which custom loops and `test_step` call too."""
    plain = cls.train_step

    @functools.wraps(plain)
    def train_step(model: Any, data: Any) -> Any:
        if "compute_loss" in vars(model):
            return plain(model, data)
        unweighted = model.compute_loss

        def compute_loss(x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Any:
            compute = functools.partial(unweighted, x, y, y_pred, sample_weight)
            return _weighted(model, compute, y_pred, sample_weight)

        vars(model)["compute_loss"] = compute_loss
        try:
            return plain(model, data)
        finally:
            del vars(model)["compute_loss"]

    cls.train_step = train_step


def _weighted(model: Any, compute: Callable[[], Any], outputs: Any, sample_weight: Any) -> Any:
    distribution = distribution_of(unwrapped(getattr(model, "optimizer", None)))
    if distribution is None or distribution.options.op != Average:
        return compute()
    backend, process_set = backend_of(keras_of(model)), distribution.options.process_set
    if not backend.outside_compiler(_has_keras_step)(model):
        return compute()
    loss = backend.outside_compiler(weighing_masks)(process_set, compute)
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
    library = keras_of(model)
    compiled = model.compiled_loss if is_tf_keras(model) else private(model, "_compile_loss")
    if compiled is None or private(compiled, "_user_loss_weights") is not None:
        return False
    losses = [loss for loss in backend_of(library).flatten(model.loss) if loss is not None]
    return bool(losses) and all(map(_is_built_in_mean, losses))


def _is_built_in_mean(loss: Any) -> bool:
    if isinstance(loss, str):
        return True
    module = getattr(getattr(loss, "fn", loss), "__module__", "")
    is_mean = getattr(loss, "reduction", "auto") in MEANS
    return is_mean and module.partition(".")[0] in ("keras", "tf_keras")
