"""Trains on two ranks and saves in each format that Keras has."""

import importlib
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_array_equal, assert_equal

from saved_models.loading import build, predict, to_array

INPUTS = np.random.default_rng(9).normal(size=(5, 3)).astype("float32")


def save_saved_model(model, path):
    importlib.import_module("tensorflow").saved_model.save(model, path)


def save_checkpoint(model, path):
    checkpoint = importlib.import_module("tensorflow").train.Checkpoint
    checkpoint(model=model, optimizer=model.optimizer).write(path)


def save_state_dict(model, path):
    importlib.import_module("torch").save(model.state_dict(), path)


# By file name: how it is saved, and how `load_keras` reads it.
FORMATS = {
    "saved_model": (save_saved_model, None),
    "export": (lambda model, path: model.export(path), None),
    "keras_saved_model": (lambda model, path: model.save(path), "load_model"),
    "model.keras": (lambda model, path: model.save(path), "load_model"),
    "model.h5": (lambda model, path: model.save(path), "load_model"),
    "model.weights.h5": (lambda model, path: model.save_weights(path), "load_weights"),
    "checkpoint": (save_checkpoint, "Checkpoint"),
    "state_dict.pt": (save_state_dict, "load_state_dict"),
}
EVERYWHERE = ["model.keras", "model.h5", "model.weights.h5"]
# Keras restores no optimizer state from these, with or without hvdlib.
WEIGHTS_ONLY = {
    ("keras", "model.h5"),
    ("keras", "state_dict.pt"),
    ("tf_keras", "keras_saved_model"),
}


def train_and_save(library, names, world, folder):
    """Rank 0 saves alone, between two fits. Returns what it saved and what the second fit gave."""
    import hvdlib.keras as hvd

    keras = importlib.import_module(library)
    hvd.init()
    try:
        keras.utils.set_random_seed(world.rank)
        if library == "keras":
            model = build(keras, hvd.SyncBatchNormalization)
        else:
            model = build(keras, keras.layers.BatchNormalization)
            hvd.SyncBatchNormalization.convert_sync_batchnorm(model)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
        model.set_weights(world.gather(model.get_weights())[0])
        x = np.random.default_rng(world.rank).normal(world.rank, size=(8, 3)).astype("float32")
        model.fit(x, x[:, :2], batch_size=4, verbose=0)
        saved = SimpleNamespace(
            library=library,
            folder=world.gather(folder)[0],
            predictions=predict(model, INPUTS),
            weights=model.get_weights(),
            state=[to_array(variable) for variable in model.optimizer.variables],
        )
        for name in names if world.rank == 0 else ():
            FORMATS[name][0](model, str(folder / name))
        world.barrier()
        model.fit(x, x[:, :2], batch_size=4, verbose=0)
        saved.later_weights = world.gather(model.get_weights())
        return saved
    finally:
        hvd.shutdown()


def check_file(saved, name, plain_process):
    path = str(saved.folder / name)
    loaded = plain_process.ask("load_keras", saved.library, FORMATS[name][1], path, INPUTS)
    assert_array_equal(loaded[0], saved.predictions, name)
    assert_equal(loaded[1], saved.weights, name)
    if (saved.library, name) not in WEIGHTS_ONLY:
        assert_equal(loaded[2], saved.state, name)


def check_later_training(saved):
    assert_equal(*saved.later_weights)
    assert not np.array_equal(saved.later_weights[0][0], saved.weights[0])
