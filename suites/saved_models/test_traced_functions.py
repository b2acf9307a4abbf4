"""`tf.saved_model.save` of functions that were traced with their collectives in them."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorflow.python.saved_model import save

import hvdlib.tensorflow as hvd
from hvdlib._savedmodel.single_process import QUERY_ANSWERS, REPLACEMENTS
from hvdlib.tensorflow._ops import saving, schema
from saved_models.loading import foreign_ops

pytestmark = pytest.mark.ranks(1)


@pytest.fixture
def job():
    hvd.init()
    yield
    hvd.shutdown()


def saved_and_loaded(function, folder):
    module = tf.Module()
    module.function = function
    tf.saved_model.save(module, str(folder), signatures={})
    assert foreign_ops(folder) == []
    return tf.saved_model.load(str(folder)).function


def every_operation(x):
    scales = {"op": hvd.Sum, "prescale_factor": 0.3, "postscale_factor": 7.0}
    flat = tf.reshape(x, [-1])
    kinds = [tf.cast(flat * 9, t) for t in ("int8", "int64", "float16", "bfloat16", "float64")]
    sparse = hvd.allreduce(tf.IndexedSlices(x, tf.range(tf.shape(x)[0]), tf.shape(x)))
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(hvd.allgather(x) ** 2) + tf.reduce_sum(hvd.broadcast(x, 0) ** 3)
    return {
        "allreduce": hvd.allreduce(x),
        "scaled": hvd.grouped_allreduce([x, *kinds, tf.complex(x, -x)], **scales),
        "sparse": [sparse.values, sparse.indices],
        "allgather": hvd.grouped_allgather([x, flat[1], x[:0], x > 0]),
        "broadcast": hvd.broadcast(x, 0),
        "alltoall": [hvd.alltoall(x), *hvd.alltoall(x, [2]), *hvd.alltoall(x, [0])],
        "reducescatter": hvd.reducescatter(x, **scales),
        "gradient": tape.gradient(loss, x),
        "sizes": [hvd.size_op(), hvd.local_size_op(), hvd.process_set_included_op()],
        "ranks": [hvd.rank_op(), hvd.local_rank_op(), hvd.join()],
    }


def test_every_op_is_saved_as_what_it_computes_in_a_job_of_one(job, tmp_path):
    x = tf.constant(np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3))
    traced = tf.function(every_operation).get_concrete_function(tf.TensorSpec([None, 3]))
    used = {op.type for op in traced.graph.get_operations() if op.type.startswith("Hvdlib")}
    assert used == set(schema.OPS) <= set(REPLACEMENTS)
    actual, expected = saved_and_loaded(traced, tmp_path)(x), traced(x)
    for name in expected:
        for ours, real in zip(*map(tf.nest.flatten, (actual[name], expected[name])), strict=True):
            assert (ours.dtype, ours.shape) == (real.dtype, real.shape), name
            rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(ours.dtype.name, 1e-6)
            assert_allclose(*(t.numpy().astype(complex) for t in (ours, real)), rounding, 0, name)


@pytest.mark.parametrize("what", schema.Query)
def test_every_query_is_answered(job, tmp_path, what):
    traced = tf.function(lambda: hvd._ops.dispatch.query(what)).get_concrete_function()
    assert saved_and_loaded(traced, tmp_path)() == traced() == QUERY_ANSWERS[what]


def test_collectives_in_branches_loops_and_custom_gradients(job, tmp_path):
    def tripled(x):
        return hvd.allreduce(x, op=hvd.Sum, postscale_factor=3.0)

    @tf.custom_gradient
    def steep(x):
        return tf.identity(x), tripled

    @tf.function
    def function(x):
        for i in tf.range(3):
            x = tf.cond(i > 0, lambda x=x: tf.function(tripled)(x), lambda x=x: x + 1)
        return steep(x)

    loaded = saved_and_loaded(function.get_concrete_function(tf.TensorSpec([])), tmp_path)
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded(x)
    assert (y, tape.gradient(y, x)) == (18, 27)


def test_shapes_that_fit_only_the_job_do_not_stop_the_model_from_loading(job, tmp_path):
    @tf.function
    def on_two_ranks(x):
        return tf.reshape(hvd.allgather(x), [2, 4]), tf.reshape(tf.zeros([hvd.size_op()]), [2])

    saved_and_loaded(on_two_ranks.get_concrete_function(tf.TensorSpec([4])), tmp_path)


def test_a_signature_that_communicates_is_saved_with_a_warning(job, tmp_path):
    module = tf.Module()
    module.mean = tf.function(lambda x: hvd.allreduce(x)).get_concrete_function(tf.TensorSpec([]))
    with pytest.warns(UserWarning, match="signature 'mean' will compute .* HvdlibAllreduce"):
        tf.saved_model.save(module, str(tmp_path), {"mean": module.mean})
    assert foreign_ops(tmp_path) == []


def test_a_tensorflow_that_saves_in_another_way_is_named(monkeypatch, tmp_path):
    named = f"TensorFlow {tf.__version__}: .*_build_meta_graph"
    monkeypatch.setattr(save, "_build_meta_graph", lambda *arguments: None)
    saving.install.__wrapped__()
    with pytest.raises(ImportError, match=named):
        tf.saved_model.save(tf.Module(), str(tmp_path))
    monkeypatch.delattr(save, "_build_meta_graph")
    with pytest.raises(ImportError, match=named):
        saving.install.__wrapped__()
