"""Horovod-style programs that shrink and grow, against one process that replays their steps."""

from collections import Counter

import pytest
import torch

from elastic.elastic_job import DISCOVERY
from jobs.job import clean_environment

pytestmark = pytest.mark.ranks(1)

COMPAT = ["-m", "hvdlib.compat"]
TORCH = """
    import torch
    import horovod.torch as hvd

    hvd.init()
    torch.manual_seed(NUMBER)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), hvd.SyncBatchNorm(4)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    data = torch.arange(53 * 3.0).view(53, 3).sin().double()
    sampler = hvd.elastic.ElasticSampler(data)
    loader = torch.utils.data.DataLoader(range(53), batch_size=2, sampler=sampler)
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, steps=[])

    @hvd.elastic.run
    def train(state):
        for state.epoch in range(state.epoch, 2):
            sampler.set_epoch(state.epoch)
            for index, batch in enumerate(loader):
                step = len(state.steps)
                if step == 5:
                    list_hosts("localhost:4\\n127.0.0.1:1")
                    await_size(state, 4)
                loss = model(data[batch]).sub(data[batch, :1]).square().mean()
                if NUMBER == 0 and step == 2:
                    model[0].weight.register_hook(lambda _: die())
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                state.steps.append([state.epoch, hvd.allgather(batch).tolist(), hvd.size()])
                sampler.record_batch(index, 2)
                state.commit()

    train(state)
    weights = [tensor.tolist() for tensor in model.state_dict().values()]
    log("end", steps=state.steps, weights=weights)
"""


def test_torch_from_4_ranks_to_3_and_back(launch_elastic):
    job = launch_elastic(
        TORCH, "-np", 4, "--min-np", 3, *DISCOVERY, hosts="localhost:4", python=COMPAT
    )
    ends = job.finish().column("end", "steps", "weights")
    assert ends == [ends[0]] * 4
    steps, weights = ends[0]
    assert [size for _, _, size in steps] == [4] * 2 + [3] * 3 + [4] * (len(steps) - 5)
    for epoch, padding in enumerate([1, 3]):
        seen = Counter(sample for number, batch, _ in steps if number == epoch for sample in batch)
        assert sorted(seen) == list(range(53))
        assert seen.total() == 53 + padding

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data = torch.arange(53 * 3.0).view(53, 3).sin().double()
    for _, batch, _ in steps:
        optimizer.zero_grad()
        model(data[batch]).sub(data[batch, :1]).square().mean().backward()
        optimizer.step()
    for ours, expected in zip(weights, model.state_dict().values(), strict=True):
        torch.testing.assert_close(torch.tensor(ours, dtype=expected.dtype), expected)


TENSORFLOW = """
    import tensorflow as tf
    import horovod.tensorflow as hvd

    first = hvd.ProcessSet([0])
    hvd.init(process_sets=[first])
    weight = tf.Variable(100.0 * NUMBER)
    norm = hvd.SyncBatchNormalization(momentum=0.0)
    norm.build((None, 1))

    @tf.function
    def step():
        log("trace", with_place=False)  # A function that reads size() is traced again.
        own = tf.cast(hvd.rank_op() + 1, tf.float32)
        with tf.GradientTape() as tape:
            loss = weight * own
        weight.assign_add(hvd.DistributedGradientTape(tape).gradient(loss, [weight])[0])
        norm(tf.fill([2, 1], own), training=True)
        return hvd.size_op()

    state = hvd.elastic.TensorFlowState([weight, *norm.weights], steps=[])

    @hvd.elastic.run
    def train(state):
        while len(state.steps) < 3:
            if len(state.steps) == 1:
                list_hosts("localhost:2")
                await_size(state, 2)
            if len(state.steps) == 2 and NUMBER == 0:
                die()
            if len(state.steps) == 2:
                weight.assign_add(1000.0 * (hvd.size() == 2))
            state.steps.append([int(step()), float(weight), float(norm.moving_mean[0])])
            state.commit()
            hvdlib.barrier()

    train(state)
    log("end", steps=state.steps)
"""


def test_a_traced_function_follows_the_size_from_one_rank(launch_elastic):
    job = launch_elastic(
        TENSORFLOW, "-np", 1, *DISCOVERY, hosts="localhost", python=COMPAT
    ).finish()
    assert job.column("end", "worker", "steps") == [(1, [[1, 1, 1], [2, 2.5, 1.5], [1, 3.5, 1]])]
    assert job.column("trace", "worker") == [(0,), (1,)]


KERAS = """
    if os.environ.get("KERAS_BACKEND") == "torch":
        sys.modules["tensorflow"] = None
    import horovod.keras as hvd
    keras = sys.modules["tf_keras" if "TF_USE_LEGACY_KERAS" in os.environ else "keras"]

    def build(seed, wrap):
        start = keras.initializers.Constant(1 + seed)
        layer = keras.layers.Dense(1, kernel_initializer=start)
        model = keras.Sequential([keras.Input([1]), layer])
        model.compile(wrap(keras.optimizers.Adam(0.1)), "mse")
        return model

    class Script(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if (state.epoch, state.batch, NUMBER) == (0, 2, 0):
                list_hosts("localhost:2")
                await_size(state, 2)
            if (state.epoch, state.batch, NUMBER) == (1, 3, 0):
                die()
        def on_train_batch_end(self, batch, logs=None):
            state.sizes.append(hvd.size())

    hvd.init()
    model, x, y = build(NUMBER, hvd.DistributedOptimizer), np.ones((8, 1)), np.zeros((8, 1))
    state = hvd.elastic.KerasState(model, batch=0, epoch=0, sizes=[])
    callbacks = [
        Script(),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]

    @hvd.elastic.run
    def train(state):
        model.fit(x, y, batch_size=2, epochs=3 - state.epoch, callbacks=callbacks, verbose=0)

    train(state)
    alone = build(0, lambda optimizer: optimizer)
    alone.fit(x, y, batch_size=2, epochs=3, verbose=0)
    weights = [[w.item() for w in each.get_weights()] for each in (model, alone)]
    log("end", sizes=state.sizes, place=[state.epoch, state.batch], weights=weights)
"""


@pytest.mark.parametrize(
    "variant",
    [{"KERAS_BACKEND": "tensorflow"}, {"KERAS_BACKEND": "torch"}, {"TF_USE_LEGACY_KERAS": "1"}],
    ids=["tensorflow", "torch", "tf_keras"],
)
def test_fit_takes_each_step_once(launch_elastic, variant):
    env = clean_environment(**variant)
    job = launch_elastic(
        KERAS, "-np", 1, *DISCOVERY, hosts="localhost", python=COMPAT, env=env
    ).finish()
    [(worker, sizes, place, weights)] = job.column("end", "worker", "sizes", "place", "weights")
    assert (worker, sizes, place) == (1, [1] * 2 + [2] * 4 + [1] * 6, [3, 0])
    assert weights[0] == pytest.approx(weights[1], rel=1e-5)
