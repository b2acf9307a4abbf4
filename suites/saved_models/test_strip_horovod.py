"""`hvdlib strip` on models that the real Horovod saved on two ranks. Horovod is not installed."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.saved_model import fingerprinting_utils

from saved_models.loading import foreign_ops, read_saved_model, serve

pytestmark = pytest.mark.ranks(1)

X = np.arange(12, dtype="float32").reshape(4, 3)


@pytest.fixture
def stripped(strip, horovod_models, tmp_path):
    def run(name):
        assert foreign_ops(horovod_models / name)
        strip(horovod_models / name, tmp_path / name)
        assert foreign_ops(tmp_path / name) == []
        return str(tmp_path / name)

    return run


def test_the_models_name_no_folder_of_the_machine_that_made_them(horovod_models):
    files = [*horovod_models.glob("*/*.pb"), *horovod_models.glob("*/variables/*")]
    assert files
    for file in files:
        assert not re.search(rb"/(home|root|tmp|usr|work)/|site-packages", file.read_bytes()), file


@pytest.mark.parametrize("name", ["adam", "sync_batch_norm"])
def test_a_fitted_model_is_rescued(stripped, horovod_models, name):
    recorded = json.loads((horovod_models / "predictions.json").read_text())
    with pytest.raises(RuntimeError, match="Op type not registered 'HorovodAllreduce'"):
        tf.saved_model.load(str(horovod_models / name))
    folder = stripped(name)
    assert_allclose(serve(folder, recorded["inputs"]), recorded[name], rtol=1e-5)
    assert tf.saved_model.load(folder).optimizer._iterations == 4


def test_rescued_batch_normalisation_trains_on_the_moments_of_its_own_batch(stripped):
    model = tf.saved_model.load(stripped("sync_batch_norm"))
    kernel, bias, gamma, beta, moving_mean, _ = (variable.numpy() for variable in model.variables)
    hidden = X @ kernel + bias
    expected = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-3) * gamma + beta
    assert_allclose(model(X, True, None), expected, rtol=1e-4)
    assert_allclose(model.variables[4], 0.99 * moving_mean + 0.01 * hidden.mean(0), rtol=1e-5)


def test_every_operation_computes_what_one_process_would(stripped):
    model = tf.saved_model.load(stripped("every_operation"))
    expected = {
        "allreduce": X,
        "scaled": 3 * X,
        "scaled integers": [12, -12],
        "grouped_allreduce": [3 * X, -3 * X],
        "allgather": X,
        "grouped_allgather": [X, -X],
        "broadcast": X,
        "alltoall": X,
        "reducescatter": 3 * X,
        "grouped_reducescatter": [X, -X],
        "sizes": [1, 1, 1],
        "ranks": [0, 0],
    }
    actual = model.communicate(X)
    rows, counts = actual.pop("alltoall with splits")
    assert_array_equal(rows, X[:3])
    assert_array_equal(counts, [1, 2])
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_array_equal(actual[name], value, name)
    assert model.weight == 2


def test_the_list_of_ops_is_that_of_the_new_graph(stripped):
    (meta_graph,) = read_saved_model(stripped("every_operation")).meta_graphs
    graph = meta_graph.graph_def
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    listed = [op.name for op in meta_graph.meta_info_def.stripped_op_list.op]
    assert listed == sorted({node.op for nodes in bodies for node in nodes})


def test_a_v1_model_serves_and_trains(stripped):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, ["serve"], stripped("session"))
        assert_array_equal(session.run("mul:0", {"x:0": X}), 2 * X)
        session.run("train", {"x:0": X})
        assert session.run("share:0") == 2 - X.sum() / 8


def test_the_copy_has_a_fingerprint_of_its_own(stripped, horovod_models):
    old, new = (
        tf.saved_model.experimental.read_fingerprint(str(folder))
        for folder in (horovod_models / "adam", stripped("adam"))
    )
    assert new.saved_model_checksum != old.saved_model_checksum
    assert new.checkpoint_hash == old.checkpoint_hash


def test_a_tensorflow_that_cannot_renew_it_is_named(strip, horovod_models, tmp_path, monkeypatch):
    monkeypatch.delattr(fingerprinting_utils, "write_fingerprint")
    error = strip(horovod_models / "adam", tmp_path / "copy", status=2).err
    assert f"TensorFlow {tf.__version__} lacks" in error
    assert list(tmp_path.iterdir()) == []
