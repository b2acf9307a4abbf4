"""`BestModelCheckpoint`."""

from __future__ import annotations

import os
from typing import Any

from hvdlib.keras._signatures import or_positionally
from hvdlib.keras._version import keras
from hvdlib.keras.callbacks._base import Logs

_Base: Any = keras.callbacks.ModelCheckpoint


class BestModelCheckpoint(_Base):  # type: ignore[misc]
    """A `ModelCheckpoint` that keeps only the best model. Set its `filepath` before `fit`."""

    @or_positionally(3, ["mode", "save_freq"], lambda third, *_: isinstance(third, str))
    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Keras checks the suffix of the path at once.
        stand_in = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(stand_in, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("set the filepath of BestModelCheckpoint before calling fit()")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
