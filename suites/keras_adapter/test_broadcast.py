"""The broadcast callback makes ranks equal before the first update, but for local variables."""

import numpy as np
import pytest

from keras_adapter.training import (
    FEATURES,
    VARIANT,
    assert_close,
    assert_identical_on_ranks,
    before_first_update,
    state,
    values,
)

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants
EAGERLY = [False, pytest.param(True, marks=only("tensorflow", "tf_keras"))]


@pytest.fixture
def broadcast(hvd):
    return hvd.callbacks.BroadcastGlobalVariablesCallback


def test_the_first_update_starts_from_the_roots_weights(trainer, hvd, keras, world, broadcast):
    data, adam = trainer.data(), keras.optimizers.Adam
    optimizer = hvd.DistributedOptimizer(adam([0.5, 0.05][world.rank]))
    model = trainer.train(trainer.model(seed=world.rank), optimizer, data, [broadcast(1)])
    trainer.check(model, trainer.reference(trainer.model(seed=1), adam(0.05), data))


def unbuilt(keras, seed, cls=None):
    def dense(units, offset):
        initializer = keras.initializers.RandomNormal(stddev=0.5, seed=10 * seed + offset)
        return keras.layers.Dense(units, kernel_initializer=initializer)

    class Subclassed(cls or keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = dense(3, 1), dense(2, 2)

        def call(self, inputs):
            return self.second(self.first(inputs))

    return Subclassed()


@pytest.mark.parametrize(
    ("eagerly", "built_on_root"),
    [
        (False, False),
        (False, True),
        pytest.param(True, False, marks=only("tensorflow", "tf_keras")),
    ],
)
def test_a_model_that_is_not_built(trainer, hvd, keras, world, broadcast, eagerly, built_on_root):
    data, adam = trainer.data(), keras.optimizers.Adam
    model = unbuilt(keras, world.rank)
    if built_on_root and world.rank == 1:
        model(data[0][0, 0])
    optimizer = hvd.DistributedOptimizer(adam(0.05))
    trainer.train(model, optimizer, data, [broadcast(1)], run_eagerly=eagerly)
    trainer.check(model, trainer.reference(unbuilt(keras, 1), adam(0.05), data))


@pytest.mark.parametrize("eagerly", EAGERLY)
def test_a_custom_step_with_two_optimizers(trainer, hvd, keras, world, broadcast, eagerly):
    def train(seed, wrap, data, callbacks):
        class TwoOptimizers(keras.Model):
            def train_step(self, data):
                self(data[0])
                for layer, optimizer in zip((self.first, self.second), self.pair, strict=True):
                    trainer.step(self, optimizer, *data, layer.trainable_weights)
                return {"loss": 0.0}

        model = unbuilt(keras, seed, TwoOptimizers)
        model.compile(loss="mse", run_eagerly=eagerly or not callbacks)
        model.pair = [wrap(keras.optimizers.Adam(0.05 + seed / 10)) for _ in range(2)]
        x, y = (part.reshape(-1, part.shape[-1]) for part in data)
        model.fit(x, y, batch_size=len(x) // 4, shuffle=False, verbose=0, callbacks=callbacks)
        return model

    data = trainer.data()
    own = [part[:, world.rank] for part in data]
    model = train(world.rank, hvd.DistributedOptimizer, own, [broadcast(1)])
    trainer.check(model, train(1, lambda optimizer: optimizer, data, None))


@pytest.mark.parametrize("kind", ["current", pytest.param("legacy", marks=only("tf_keras"))])
def test_state_that_only_the_root_has(trainer, hvd, keras, world, broadcast, kind):
    adam = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).Adam
    earlier, later = trainer.data(seed=1), trainer.data(seed=2)
    model, optimizer = trainer.model(), adam(0.05)
    if world.rank == 0:
        trainer.reference(model, optimizer, earlier)
    trainer.train(model, hvd.DistributedOptimizer(optimizer), later, [broadcast(0)])
    both = [np.concatenate(parts) for parts in zip(earlier, later, strict=True)]
    trainer.check(model, trainer.reference(trainer.model(), adam(0.05), both))


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("Adam", "argument"),
        ("Adafactor", "method"),
        ("RMSprop", "optimizer"),
        pytest.param("legacy", "argument", marks=only("tf_keras")),
    ],
)
def test_local_variables_and_their_slots_are_untouched(
    trainer, hvd, keras, world, broadcast, kind, how
):
    """The local kernel has the shape of a shared one."""
    local = keras.layers.Dense(3, use_bias=False)
    model, kernel = trainer.model(local, seed=world.rank), local.kernel
    cls = keras.optimizers.legacy.Adam if kind == "legacy" else getattr(keras.optimizers, kind)
    optimizer = cls(0.05)
    trainer.loop(model, optimizer, trainer.data(steps=1 + world.rank))

    def read():
        return model.get_weights() + state(optimizer)

    own, observer = read(), before_first_update(keras, read)
    roots = world.gather(own)[0]
    is_local = [w is kernel for w in model.weights] + slots_moved_by(trainer, cls, model, kernel)

    hvd.DistributedOptimizer(optimizer)
    callback = broadcast(0, local_variables=kernel if how == "argument" else None)
    if how != "argument":
        (callback if how == "method" else optimizer).register_local_var(kernel)
    trainer.train(model, optimizer, trainer.data(steps=1), [callback, observer])
    assert sum(is_local) >= 2
    for seen, mine, root, stays in zip(observer.seen, own, roots, is_local, strict=True):
        np.testing.assert_array_equal(seen, mine if stays else root)
        assert not (stays and world.rank and mine.any() and np.array_equal(mine, root))


def slots_moved_by(trainer, cls, model, kernel):
    """For each variable of the optimizer, whether it depends on the gradient of `kernel`."""
    states = []
    for size in (1, 2):
        weights = [trainer.variable(value) for value in model.get_weights()]
        sizes = [size if weight is kernel else 1 for weight in model.weights]
        gradients = [
            trainer.tensor(np.full(w.shape, s)) for w, s in zip(weights, sizes, strict=True)
        ]
        optimizer = cls(0.05)
        optimizer.apply_gradients(zip(gradients, weights, strict=True))
        states.append(state(optimizer))
    return [not np.array_equal(*pair) for pair in zip(*states, strict=True)]


@only("tensorflow", "torch")
@pytest.mark.parametrize("eagerly", EAGERLY)
def test_a_local_layer_that_is_not_built(trainer, hvd, keras, world, broadcast, eagerly):
    data = trainer.data(steps=1)
    model, own, roots = (unbuilt(keras, seed) for seed in (world.rank, world.rank, 0))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.0))
    callback = broadcast(0, local_variables=[model.second])
    trainer.train(model, optimizer, data, [callback], run_eagerly=eagerly)
    own(data[0][0, 0]), roots(data[0][0, 0])
    assert_close(model.get_weights(), roots.get_weights()[:2] + own.get_weights()[2:], 0)


@only("tensorflow", "torch")
def test_local_variables_may_differ_in_shape(trainer, hvd, keras, world, broadcast):
    def fit(local):
        optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.Adam(), local_layers=local)
        trainer.train(model, optimizer, trainer.data(steps=1), [broadcast(0)])

    shard = [keras.layers.Dense(4 + world.rank, name="shard"), keras.layers.Dense(3)]
    model = trainer.model(*shard, seed=world.rank)
    with pytest.raises(hvd.MismatchError, match=r"(?s)variable 2 .*shard.*\[3, 4\].*\[3, 5\]"):
        fit(None)
    fit(shard)
    assert_identical_on_ranks(world, model.get_weights()[:2] + model.get_weights()[6:])


@only("tensorflow", "torch")
def test_slots_of_unknown_owner_are_refused(trainer, hvd, keras, broadcast):
    class Secretive(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.add_variable_from_reference(variables[0], "hidden")

    model = trainer.model()
    callback = broadcast(0, local_variables=model.weights[0])
    with pytest.raises(NotImplementedError, match=f"hidden of Secretive .*{keras.__version__}"):
        trainer.train(model, hvd.DistributedOptimizer(Secretive()), trainer.data(), [callback])


@only("tensorflow", "tf_keras")
def test_a_checkpoint_that_only_the_root_restores(trainer, hvd, keras, tf, world, broadcast):
    """TensorFlow restores a slot only when it is created."""
    earlier, later, adam = trainer.data(seed=1), trainer.data(seed=2), keras.optimizers.Adam
    reference = trainer.reference(trainer.model(), adam(0.05), earlier)
    model, optimizer = trainer.model(), hvd.DistributedOptimizer(adam(0.05))
    if world.rank == 0:
        saved = tf.train.Checkpoint(model=reference, optimizer=reference.optimizer)
        path = saved.write(str(world.tmp_path / "state"))
        if VARIANT == "tensorflow":
            optimizer.build(model.trainable_weights)
        tf.train.Checkpoint(model=model, optimizer=optimizer).read(path).expect_partial()
    trainer.train(model, optimizer, later, [broadcast(0)])
    trainer.check(model, trainer.reference(reference, reference.optimizer, later))


@pytest.mark.usefixtures("mixed_float16")
def test_the_loss_scale_is_broadcast(trainer, hvd, keras, world, broadcast):
    scaled = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(0.1), initial_scale=[4.0, 64.0][world.rank]
    )
    model = trainer.model(seed=world.rank)
    trainer.train(model, hvd.DistributedOptimizer(scaled), trainer.data(), [broadcast(0)])
    assert values([scaled.loss_scale if VARIANT == "tf_keras" else scaled.dynamic_scale]) == [4]
    assert_identical_on_ranks(world, model.get_weights())


def test_broadcast_variables(trainer, hvd, keras, world):
    layer = keras.layers.Dense(2, dtype="bfloat16")
    layer.build((None, FEATURES))
    layer.bias.assign(layer.bias + world.rank)
    variables = [trainer.variable(world.rank), trainer.variable([]), layer.bias]
    hvd.broadcast_variables(iter(variables), 1)
    assert values(variables[:1]) == [1]
    assert float(layer.bias[0]) == 1
    with pytest.raises(ValueError, match="expected variables, not 1"):
        hvd.broadcast_variables([1], 0)
    with pytest.raises(ValueError, match=r"root_rank must be one of the ranks \[0, 1\], not 2"):
        hvd.broadcast_variables(variables, 2)


@pytest.mark.parametrize("through", ["callback", "optimizer"])
def test_registering_what_the_broadcast_has_overwritten(
    trainer, hvd, keras, world, broadcast, through
):
    shard, alike = keras.layers.Dense(3, name="shard"), keras.layers.Dense(3)
    model, callback = trainer.model(shard, alike), broadcast(0)
    shard.bias.assign(shard.bias + world.rank)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD())
    trainer.train(model, optimizer, trainer.data(steps=1), [callback], run_eagerly=True)
    register = (callback if through == "callback" else optimizer).register_local_var
    for late in (shard, shard.bias):
        with pytest.raises(ValueError, match=r"register_local_var comes too late for .*shard/bias"):
            register(late)
    register(alike)


@only("tensorflow", "tf_keras")
def test_weights_that_an_eager_step_creates(trainer, hvd, keras, world, broadcast):
    def train(seed, wrap, data, callbacks):
        class OwnLayers(keras.Model):
            def __init__(self):
                super().__init__()
                self.inner = unbuilt(keras, seed)

            def train_step(self, data):
                self.inner(data[0])
                trainer.step(self.inner, self.optimizer, *data)
                return {"loss": 0.0}

        model = OwnLayers()
        model.compile(wrap(keras.optimizers.Adam(0.05)), run_eagerly=True)
        x, y = (part.reshape(-1, part.shape[-1]) for part in data)
        model.fit(x, y, batch_size=len(x) // 4, shuffle=False, verbose=0, callbacks=callbacks)
        return model.inner

    data = trainer.data()
    own = [part[:, world.rank] for part in data]
    model = train(world.rank, hvd.DistributedOptimizer, own, [broadcast(1)])
    trainer.check(model, train(1, lambda optimizer: optimizer, data, None))


def test_local_variables_are_checked(broadcast):
    with pytest.raises(ValueError, match="must be a variable or a layer, not 'kernel'"):
        broadcast(0, local_variables=["kernel"])
