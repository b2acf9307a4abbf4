"""Writes what users store into a new folder, with the hvdlib that is installed.

A folder in `samples/` is named after the commit that wrote it, and never changes.
"""

import argparse
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np

INPUTS = np.arange(12, dtype="float32").reshape(4, 3) ** 2 / 50
MODULES = [
    *("hvdlib", "hvdlib.elastic", "hvdlib.torch", "hvdlib.torch.elastic", "hvdlib.tensorflow"),
    *("hvdlib.tensorflow.elastic", "hvdlib.keras", "hvdlib.keras.callbacks"),
    "hvdlib.keras.elastic",
]


def public_objects(folder):
    """A model or a checkpoint may hold any of them, and pickle stores where they are defined."""
    pickles = {}
    for module in map(importlib.import_module, MODULES):
        objects = {name: getattr(module, name) for name in module.__all__}
        members = vars(objects.get("Compression", object))
        objects |= {f"Compression.{k}": v for k, v in members.items() if not k.startswith("_")}
        for name, value in objects.items():
            if not inspect.ismodule(value) and name != "SyncBatchNormalization":
                pickles[f"{module.__name__}:{name}"] = pickle.dumps(value)
    (folder / "public_objects.pickle").write_bytes(pickle.dumps(pickles))


def torch_checkpoint(folder):
    import torch

    import hvdlib.torch as hvd

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), hvd.SyncBatchNorm(2))
    model.reduce = hvd.allreduce
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    model(torch.tensor(INPUTS)).pow(3).sum().backward()
    optimizer.step()
    sampler = hvd.elastic.ElasticSampler(range(10), shuffle=False)
    sampler.record_batch(0, 2)
    flags = argparse.Namespace(compression=hvd.Compression.fp16, op=hvd.Adasum)
    stored = {"model": model, "optimizer": optimizer, "sampler": sampler, "flags": flags}
    if hvd.rank() == 0:
        torch.save(stored, folder / "checkpoint.pt")
    return {
        "torch": model.eval()(torch.tensor(INPUTS)).tolist(),
        "momentum": optimizer.state[model[0].weight]["momentum_buffer"].tolist(),
        "sampler": sampler.state_dict(),
    }


def keras_models(folder):
    import keras

    import hvdlib.keras as hvd

    layers = [keras.Input([3]), keras.layers.Dense(2), hvd.SyncBatchNormalization()]
    model = keras.Sequential(layers)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), backward_passes_per_step=2)
    model.compile(optimizer, "mse")
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(INPUTS, INPUTS[:, :2], batch_size=2, epochs=2, callbacks=callbacks, verbose=0)
    if hvd.rank() == 0:
        model.save(folder / "model.keras")
        model.export(folder / "saved_model", verbose=False)
    return {
        "keras": model.predict(INPUTS, verbose=0).tolist(),
        "adam": [variable.numpy().tolist() for variable in model.optimizer.variables],
    }


def states(folder):
    """These hold objects of private classes. A rank writes them without communicating."""
    import keras
    import tensorflow as tf
    import torch

    import hvdlib.keras
    import hvdlib.tensorflow
    import hvdlib.torch

    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = hvdlib.torch.elastic.ElasticSampler(range(10))
    keras_state = hvdlib.keras.elastic.KerasState(
        keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]), batch=3
    )
    hvdlib.keras.elastic.UpdateBatchStateCallback(keras_state).on_train_begin()
    stored = {
        "torch": hvdlib.torch.elastic.TorchState(model, optimizer, sampler=sampler, batch=3),
        "tensorflow": hvdlib.tensorflow.elastic.TensorFlowState([tf.Variable(1.0)], batch=3),
        "keras": keras_state,
        "v1": hvdlib.tensorflow.DistributedOptimizer(
            tf.compat.v1.train.GradientDescentOptimizer(1.0), backward_passes_per_step=2
        ),
    }
    (folder / "states.pickle").write_bytes(pickle.dumps(stored))


def callbacks(folder):
    import hvdlib.keras as hvd

    stored = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(1),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=1, steps_per_epoch=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=1),
        hvd.callbacks.BestModelCheckpoint(monitor="loss"),
    ]
    (folder / "callbacks.pickle").write_bytes(cloudpickle.dumps(stored))


def graph_with_ops(folder):
    """Only a v1 SavedModel keeps hvdlib's ops, and so depends on their names and attributes."""
    import tensorflow as tf

    import hvdlib.tensorflow as hvd

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder("float32", [None, 3])
        outputs = {
            "allreduce": hvd.allreduce(x, op=hvd.Sum, name="a"),
            "allgather": hvd.allgather(x, name="b"),
            "broadcast": hvd.broadcast(x, 1, name="c"),
            "alltoall": hvd.alltoall(x, name="d"),
            "reducescatter": hvd.reducescatter(x, op=hvd.Sum, name="e"),
            "size": hvd.size_op(),
        }
        if hvd.rank() == 0:
            tf.compat.v1.saved_model.simple_save(session, str(folder / "graph"), {"x": x}, outputs)


if __name__ == "__main__":
    import hvdlib

    hvdlib.init()
    target = Path(sys.argv[1])
    target.mkdir(exist_ok=True, parents=True)
    expected = torch_checkpoint(target) | keras_models(target)
    graph_with_ops(target)
    if hvdlib.rank() == 0:
        public_objects(target)
        states(target)
        callbacks(target)
        (target / "expected.json").write_text(json.dumps(expected) + "\n")
    hvdlib.barrier()
