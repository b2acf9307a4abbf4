"""`TensorFlowState` in a v1 graph. suites/elastic has jobs that change."""

import pytest

pytestmark = pytest.mark.ranks(2)


def test_a_session_is_synced_and_restored_without_new_nodes(hvd, world):
    import tensorflow as tf

    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        variable = tf.compat.v1.Variable([1.0 + world.rank])
        double = variable.assign(2 * variable)
        session.run(variable.initializer)
        state = hvd.elastic.TensorFlowState(step=world.rank)
        graph.finalize()
        state.sync()
        assert session.run(double) == [2]
        state.step = 5
        state.restore()
        assert (session.run(variable), state.step) == ([1], 0)


def test_the_keras_state_is_there_too(hvd):
    assert issubclass(hvd.elastic.TensorFlowKerasState, hvd.elastic.ObjectState)
