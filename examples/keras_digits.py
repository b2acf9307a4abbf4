"""Trains a Keras convolutional network on scikit-learn's handwritten digits, and saves it.

mpirun -np 4 python examples/keras_digits.py [digits.keras]

It runs on the tensorflow and torch backends of Keras. The file loads without hvdlib.
"""

import sys
from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_digits

import hvdlib.keras as hvd

EPOCHS = 10
BATCH = 64  # over all ranks
HELD_OUT = 360
REQUIRED_ACCURACY = 0.95


def load() -> tuple[Any, Any]:
    """The same shuffled images and labels on every rank."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return digits.images[order, ..., None].astype("float32") / 16, digits.target[order]


def share(array: Any) -> Any:
    """This rank's rows. All get equally many, because all must take equally many steps."""
    return array[hvd.rank() :: hvd.size()][: len(array) // hvd.size()]


def build() -> Any:
    model = keras.Sequential(
        [
            keras.Input([8, 8, 1]),
            keras.layers.Conv2D(32, 3),
            hvd.SyncBatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.003))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main() -> int:
    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    images, labels = load()
    model = build()
    history = model.fit(
        share(images[HELD_OUT:]),
        share(labels[HELD_OUT:]),
        batch_size=max(BATCH // hvd.size(), 1),
        epochs=EPOCHS,
        validation_data=(share(images[:HELD_OUT]), share(labels[:HELD_OUT])),
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
        ],
        verbose=2 if hvd.rank() == 0 else 0,
    )
    score = history.history["val_accuracy"][-1]
    if hvd.rank() == 0:
        print(f"held-out accuracy on {hvd.size()} ranks: {score:.1%}")
        if len(sys.argv) > 1:
            model.save(sys.argv[1])
    return 0 if score >= REQUIRED_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
