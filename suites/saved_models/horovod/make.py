r"""Saves the models beside this file, with Horovod 0.28.1 on TensorFlow 2.13.

tox exec -e horovod-tensorflow -- \
    "$PWD"/ci/loopback mpirun -np 2 python "$PWD"/suites/saved_models/horovod/make.py
"""

import json
import shutil
from pathlib import Path

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf

HERE = Path(__file__).parent
INPUTS = np.arange(12, dtype="float32").reshape(4, 3) ** 2 / 50


def emptied(name):
    shutil.rmtree(HERE / name, ignore_errors=True)
    return str(HERE / name)


def fitted(name, *layers):
    """Returns the predictions."""
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.Input([3], name="x"), *layers])
    model.compile(hvd_keras.DistributedOptimizer(tf.keras.optimizers.Adam()), "mse")
    x = np.random.default_rng(hvd.rank()).normal(size=(16, 3)).astype("float32")
    model.fit(x, x[:, :2], batch_size=4, verbose=0)
    if hvd.rank() == 0:
        tf.saved_model.save(model, emptied(name))
    return model(INPUTS).numpy().tolist()


class EveryOperation(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def serve(self, x):
        return x * self.weight

    @tf.function(input_signature=[tf.TensorSpec([4, 3])])
    def communicate(self, x):
        scales = {"prescale_factor": 0.5, "postscale_factor": 6.0}
        hvd.broadcast_([self.weight], 1)
        hvd.join()
        return {
            "allreduce": hvd.allreduce(x),
            "scaled": hvd.allreduce(x, op=hvd.Sum, **scales),
            "scaled integers": hvd.allreduce(tf.constant([5, -5]), op=hvd.Sum, **scales),
            "grouped_allreduce": hvd.grouped_allreduce([x, -x], op=hvd.Sum, **scales),
            "allgather": hvd.allgather(x),
            "grouped_allgather": hvd.grouped_allgather([x, -x]),
            "broadcast": hvd.broadcast(x, 1),
            "alltoall": hvd.alltoall(x),
            "alltoall with splits": hvd.alltoall(x, [1, 2]),
            "reducescatter": hvd.reducescatter(x, op=hvd.Sum, **scales),
            "grouped_reducescatter": hvd.grouped_reducescatter([x, -x], op=hvd.Sum),
            "sizes": [hvd.size_op(), hvd.local_size_op(), hvd.process_set_included_op()],
            "ranks": [hvd.rank_op(), hvd.local_rank_op()],
        }


def session():
    """A v1 training graph."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as running:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        weight = v1.Variable(2.0, name="weight", use_resource=False)
        y = x * weight
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.125))
        optimizer.minimize(tf.reduce_sum(y), name="train")
        hvd.broadcast_([weight], 0, name="share")
        running.run(weight.initializer)
        builder = v1.saved_model.Builder(emptied("session"))
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
        builder.add_meta_graph_and_variables(running, ["serve"], {"serving_default": signature})
        builder.save()


hvd.init()
recorded = {
    "inputs": INPUTS.tolist(),
    "adam": fitted("adam", tf.keras.layers.Dense(2)),
    "sync_batch_norm": fitted(
        "sync_batch_norm", tf.keras.layers.Dense(2), hvd.SyncBatchNormalization()
    ),
}
if hvd.rank() == 0:
    (HERE / "predictions.json").write_text(json.dumps(recorded) + "\n")
    module = EveryOperation()
    tf.saved_model.save(module, emptied("every_operation"), module.serve)
    session()
