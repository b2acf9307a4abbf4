"""`jit_compile`: XLA cannot compile a collective, and torch.compile has to leave it alone."""

import pytest

from keras_adapter.training import numpy

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants


@pytest.fixture
def simulated_gpu(tf, monkeypatch):
    """Keras takes a listed GPU as its cue for XLA, which then runs on the CPU."""
    devices = [*tf.config.list_physical_devices(), tf.config.PhysicalDevice("/gpu:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: devices)


@only("tensorflow")
@pytest.mark.usefixtures("simulated_gpu")
@pytest.mark.parametrize("wrapped", ["before compile", "after compile", "before init"])
def test_auto_trains_correctly_beside_a_gpu(trainer, hvd, keras, wrapped):
    data, model, optimizer = trainer.data(), trainer.model(), keras.optimizers.SGD(0.1)
    if wrapped == "before init":
        hvd.shutdown()
        model.compile("sgd", "mse")
        assert model.jit_compile, "a program that does not use hvdlib keeps XLA"
    if wrapped == "after compile":
        model.compile(optimizer, "mse", jit_compile="auto")
        hvd.DistributedOptimizer(optimizer)
    else:
        model.compile(hvd.DistributedOptimizer(optimizer), "mse", jit_compile="auto")
    hvd.init()
    trainer.fit(model, data)
    trainer.check(model, trainer.reference(trainer.model(), keras.optimizers.SGD(0.1), data))


@only("tensorflow", "tf_keras")
@pytest.mark.parametrize("window", [1, pytest.param(2, marks=only("tensorflow"))])
def test_true_is_refused_with_advice_that_works(trainer, hvd, keras, window):
    data, model, sgd = trainer.data(), trainer.model(), keras.optimizers.SGD
    optimizer = hvd.DistributedOptimizer(
        sgd(0.1), backward_passes_per_step=window, average_aggregated_gradients=True
    )
    with pytest.raises(NotImplementedError, match=r"XLA cannot compile .* Use jit_compile=False"):
        trainer.train(model, optimizer, data, jit_compile=True)
    trainer.train(model, optimizer, data, jit_compile=False)
    trainer.check(model, trainer.reference(trainer.model(), sgd(0.1), data, window))


@only("tensorflow")
def test_keras_itself_turns_true_off_for_sync_batch_normalization(trainer, hvd):
    model = trainer.model(hvd.SyncBatchNormalization())
    with pytest.warns(UserWarning, match="Proceeding with `jit_compile=False`"):
        model.compile("sgd", "mse", jit_compile=True)
    assert not model.jit_compile


@only("tensorflow", "tf_keras")
def test_passes_compiled_apart_from_the_update(trainer, hvd, keras, tf):
    class Split(keras.Model):
        @tf.function(jit_compile=True, autograph=False)
        def gradients(self, x, y):
            return trainer.gradients(self, x, y)

        def train_step(self, data):
            pairs = zip(self.gradients(*data), self.trainable_weights, strict=True)
            self.optimizer.apply_gradients(pairs)
            return {"loss": 0.0}

    data, sgd = trainer.data(), keras.optimizers.SGD
    model = trainer.train(trainer.model(cls=Split), hvd.DistributedOptimizer(sgd(0.1)), data)
    trainer.check(model, trainer.reference(trainer.model(), sgd(0.1), data))


@only("torch")
def test_torch_compile_leaves_the_reduction_out(trainer, hvd, keras, world):
    """What `jit_compile=True` does to a whole step, which takes Dynamo half a minute to trace."""
    import torch

    weight, optimizer = trainer.variable([0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build([weight])
    step = torch.compile(lambda half: optimizer.apply([2 * half], [weight]), backend="eager")
    for count in (1, 2):
        step(trainer.tensor([1 + world.rank]))
        assert numpy(weight) == [-3 * count]
