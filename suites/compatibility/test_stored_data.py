"""What earlier versions stored opens whole. `write_samples.py` wrote the samples, on two ranks."""

import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest

from compatibility.write_samples import INPUTS

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def backend():
    return "shm"


@pytest.fixture(params=["4fa0b57", "fd7a13f"])
def samples(request):
    return Path(__file__).with_name("samples") / request.param


@pytest.fixture
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


def test_a_pickled_torch_model_and_its_checkpoint(hvd, world, samples, expected):
    import torch

    import hvdlib.torch

    stored = torch.load(samples / "checkpoint.pt", weights_only=False)
    model, optimizer = stored["model"], stored["optimizer"]
    assert type(model[1]) is hvdlib.torch.SyncBatchNorm
    np.testing.assert_allclose(model.eval()(torch.tensor(INPUTS)).tolist(), expected["torch"], 1e-5)
    assert optimizer.state[model[0].weight]["momentum_buffer"].tolist() == expected["momentum"]
    assert stored["sampler"].state_dict() == expected["sampler"]
    assert stored["flags"].compression is hvdlib.torch.Compression.fp16
    assert stored["flags"].op == hvd.Adasum
    assert model.reduce(torch.tensor([world.rank + 1.0])).item() == 1.5

    values = torch.tensor(INPUTS[:, :2])
    reference = torch.nn.BatchNorm1d(2)
    reference.load_state_dict(model[1].state_dict())
    own = model[1].train()(values.chunk(2)[world.rank])
    torch.testing.assert_close(own, reference(values).chunk(2)[world.rank])


def test_pickled_elastic_states_and_a_v1_optimizer(hvd, world, samples):
    import tensorflow as tf

    stored = pickle.loads((samples / "states.pickle").read_bytes())
    for state in (stored["torch"], stored["tensorflow"], stored["keras"]):
        state.batch = 7
        state.restore()
        state.sync()
        assert state.batch == 3
    weight = tf.Variable(0.0)
    for _ in range(2):
        stored["v1"].minimize(lambda: weight * (world.rank + 1), var_list=[weight])
    assert weight.numpy() == -3


def test_a_keras_file(hvd, samples, expected):
    import hvdlib.keras

    model = hvdlib.keras.load_model(samples / "model.keras")
    assert isinstance(model.layers[-1], hvdlib.keras.SyncBatchNormalization)
    assert [variable.numpy().tolist() for variable in model.optimizer.variables] == expected["adam"]
    np.testing.assert_allclose(model(INPUTS), expected["keras"], 1e-5)


def test_a_saved_model(samples, expected):
    import tensorflow as tf

    model = tf.saved_model.load(str(samples / "saved_model"))
    np.testing.assert_allclose(model.serve(INPUTS), expected["keras"], 1e-5)


def test_a_saved_graph_that_holds_the_ops(hvd, world, samples):
    import tensorflow as tf

    import hvdlib.tensorflow  # noqa: F401

    inputs = [INPUTS, INPUTS + 100]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(samples / "graph"))
        signature = graph.signature_def["serving_default"]
        fetches = {name: output.name for name, output in signature.outputs.items()}
        results = session.run(fetches, {signature.inputs["x"].name: inputs[world.rank]})
    own = slice(2 * world.rank, 2 * world.rank + 2)
    np.testing.assert_equal(
        results,
        {
            "allreduce": sum(inputs),
            "allgather": np.concatenate(inputs),
            "broadcast": inputs[1],
            "alltoall": np.concatenate([rows[own] for rows in inputs]),
            "reducescatter": sum(inputs)[own],
            "size": 2,
        },
    )


@pytest.fixture
def public_objects():
    path = Path(__file__).with_name("samples") / "4fa0b57" / "public_objects.pickle"
    return pickle.loads(path.read_bytes())


def test_every_public_object_that_the_release_pickled(public_objects):
    wrong = {}
    for name, data in public_objects.items():
        current = pkgutil.resolve_name(name)
        try:
            loaded = pickle.loads(data)
        except (ImportError, AttributeError) as error:
            wrong[name] = error
            continue
        # What has since got a fast path comes back without it.
        if type(current).__name__ == "FastPath" and loaded is not current:
            current = current.__wrapped__
        # A bound method comes back with an object of its own.
        if getattr(loaded, "__func__", loaded) != getattr(current, "__func__", current):
            wrong[name] = loaded
    assert wrong == {}


def test_what_the_release_could_pickle_can_still_be_pickled(public_objects):
    refused = {}
    for name in public_objects:
        try:
            pickle.loads(pickle.dumps(pkgutil.resolve_name(name)))
        except (TypeError, pickle.PickleError) as error:
            refused[name] = error
    assert refused == {}


def test_keras_callbacks_of_the_release_serve_a_fit(hvd, world):
    import keras

    import hvdlib.keras

    path = Path(__file__).with_name("samples") / "4fa0b57" / "callbacks.pickle"
    callbacks = pickle.loads(path.read_bytes())
    callbacks[0] = pickle.loads(pickle.dumps(callbacks[0]))
    callbacks[-1].filepath = str(world.tmp_path / f"best{world.rank}.keras")
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    model.compile(hvdlib.keras.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    inputs = INPUTS + world.rank
    history = model.fit(inputs, INPUTS[:, :2], 2, epochs=3, callbacks=callbacks, verbose=0).history
    assert float(model.optimizer.learning_rate) == pytest.approx(0.05)
    first, second = world.gather((history["loss"], model.get_weights()))
    np.testing.assert_equal(first, second)
    assert Path(callbacks[-1].filepath).exists()
