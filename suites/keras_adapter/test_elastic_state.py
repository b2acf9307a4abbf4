"""`KerasState` within a job of fixed size. suites/elastic has jobs that change."""

import numpy as np
import pytest

pytestmark = pytest.mark.ranks(2)


def test_local_variables_stay_and_half_a_step_is_dropped(keras, hvd, world):
    def dense(value):
        start = keras.initializers.Constant(value)
        return keras.layers.Dense(1, use_bias=False, kernel_initializer=start)

    def values():
        return [weight.item() for weight in model.get_weights()]

    model = keras.Sequential([keras.Input([1]), dense(1 + world.rank), dense(3 + world.rank)])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), backward_passes_per_step=2)
    optimizer.register_local_var(model.layers[1])
    model.compile(optimizer, "mae", run_eagerly=True)
    state, batch = hvd.elastic.KerasState(model), (np.ones((1, 1)), np.zeros((1, 1)))
    state.sync()
    for passes in (3, 1, 1):
        for _ in range(passes):
            model.train_on_batch(*batch)
        assert (values() == [1, 3 + world.rank]) == (passes == 1)
        state.restore()
        assert values() == [1, 3 + world.rank]


def test_bad_arguments(keras, hvd):
    with pytest.raises(ValueError, match="no weights yet"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match="batch=0"):
        hvd.elastic.UpdateBatchStateCallback(hvd.elastic.ObjectState())
    with pytest.raises(ValueError, match="positive integer"):
        hvd.elastic.CommitStateCallback(hvd.elastic.ObjectState(), 0)
