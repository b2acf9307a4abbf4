"""Keeps `jit_compile="auto"` from choosing XLA, which cannot compile collectives.

Keras chooses it whenever a GPU is visible. Whether a step communicates is not known by then: a
model may be given further optimizers after `compile()`, or reduce in its own `train_step`. So the
choice is overruled for every model compiled in an initialised job.
"""

from __future__ import annotations

import functools
from typing import Any

from hvdlib._core.lifecycle import is_initialized
from hvdlib.keras._optimizer.step import distribution_of
from hvdlib.keras._optimizer_kinds import family
from hvdlib.keras._version import keras, private

_RESOLVE = "_resolve_auto_jit_compile"


def overrule_auto() -> None:
    if keras.__name__ != "keras" or keras.backend.backend() != "tensorflow":
        return
    resolve = private(keras.Model, _RESOLVE, keras)

    @functools.wraps(resolve)
    def resolve_unless_distributed(model: Any) -> bool:
        optimizers = family(getattr(model, "optimizer", None))
        return not (is_initialized() or any(map(distribution_of, optimizers))) and resolve(model)

    setattr(keras.Model, _RESOLVE, resolve_unless_distributed)
