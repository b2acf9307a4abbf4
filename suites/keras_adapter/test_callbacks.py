"""Metric averages, learning rates and the best checkpoint."""

import numpy as np
import pytest

from keras_adapter.training import BATCH, assert_close, numpy

pytestmark = pytest.mark.ranks(2)
only = pytest.mark.variants


def test_metrics_weighted_by_sample_count_are_those_of_all_data(trainer, hvd, keras, world):
    x, y = (part.reshape(-1, part.shape[-1]) for part in trainer.data())
    train, held = [slice(0, 2), slice(2, 16)], [slice(16, 28), slice(28, 32)]
    train, held = train[world.rank], held[world.rank]
    model = trainer.model()
    errors = np.square(numpy(model(x)) - y)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    average = hvd.callbacks.MetricAverageCallback(
        sample_count=len(x[train]), val_sample_count=lambda: len(x[held])
    )
    history = model.fit(
        x[train], y[train], 16, verbose=0, callbacks=[average], validation_data=(x[held], y[held])
    ).history
    assert history["loss"] == pytest.approx([errors[:16].mean()], rel=1e-5)
    assert history["val_loss"] == pytest.approx([errors[16:].mean()], rel=1e-5)


def test_metrics_of_all_kinds(trainer, hvd, world):
    logs = {"loss": world.rank, "recall": np.array([1, world.rank]), "note": f"{world.rank}"}
    logs["tensor"] = trainer.tensor(world.rank)
    if world.rank:
        logs = {"extra": 7.0} | dict(reversed(logs.items()))
    hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs.pop("recall").tolist() == [1, 0.5]
    assert logs.pop("extra", 7) == 7
    assert logs == {"loss": 0.5, "tensor": 0.5, "note": f"{world.rank}"}


def test_a_rank_without_samples_does_not_count(hvd, world):
    logs = {"loss": [np.nan, 3.0][world.rank]}
    hvd.callbacks.MetricAverageCallback(sample_count=world.rank).on_epoch_end(0, logs)
    assert logs == {"loss": 3}
    with pytest.raises(ValueError, match="not negative: -1"):
        hvd.callbacks.MetricAverageCallback(sample_count=-1)


def rates_of_fit(trainer, keras, callback, optimizer, epochs):
    rates = []
    model = trainer.model()
    model.compile(optimizer, "mse", run_eagerly=True)
    recorder = keras.callbacks.LambdaCallback(
        on_batch_end=lambda *_, **__: rates.append(float(numpy(optimizer.learning_rate)))
    )
    history = trainer.fit(model, trainer.data(2), epochs=epochs, callbacks=[callback, recorder])
    assert history.history["lr"] == pytest.approx(rates[1::2])
    return rates


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.5, 1, 3), [0.3, 0.3, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05]),
        ((lambda epoch: 1 + epoch, 0, None, False), [0.1 + 0.05 * step for step in range(8)]),
    ],
    ids=["staircase", "smooth"],
)
def test_schedule(trainer, hvd, keras, arguments, expected):
    callback = hvd.callbacks.LearningRateScheduleCallback(0.1, *arguments)
    rates = rates_of_fit(trainer, keras, callback, keras.optimizers.SGD(0.3), 4)
    assert rates == pytest.approx(expected)


@only("tensorflow", "torch")
@pytest.mark.parametrize(
    ("epochs", "expected"), [(2, [5, 6, 7, 8, 8, 8]), (1.5, [16 / 3, 20 / 3, 8, 8, 8, 8])]
)
def test_warmup(trainer, hvd, keras, world, capsys, epochs, expected):
    callback = hvd.callbacks.LearningRateWarmupCallback(0.08, epochs, verbose=1)
    rates = rates_of_fit(trainer, keras, callback, keras.optimizers.Adam(0.3), 3)
    assert rates == pytest.approx([rate / 100 for rate in expected])
    assert ("Epoch 2: the learning rate has warmed up" in capsys.readouterr().out) != world.rank


@pytest.mark.parametrize(
    ("kind", "correct"),
    [
        ("current", True),
        pytest.param("current", False, marks=only("torch")),
        pytest.param("legacy", True, marks=only("tf_keras")),
    ],
)
def test_momentum_correction(trainer, hvd, keras, kind, correct):
    """The reference scales the momentum for one batch, which a traced step could not do."""
    data, reference = trainer.data(), trainer.model()
    velocities, rates = [0] * 4, [0.1, 0.1, 0.2, 0.3, 0.4]
    for step, batch in enumerate(zip(*data, strict=True)):
        gradients = trainer.gradients(reference, *(part.reshape(2 * BATCH, -1) for part in batch))
        momentum = 0.9 * (rates[step + 1] / rates[step] if correct else 1)
        velocities = [
            momentum * velocity - rates[step + 1] * numpy(gradient)
            for velocity, gradient in zip(velocities, gradients, strict=True)
        ]
        reference.set_weights(list(map(np.add, reference.get_weights(), velocities)))

    sgd = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).SGD(0.7, 0.9)
    callback = hvd.callbacks.LearningRateScheduleCallback(
        0.1, lambda epoch: 1 + 4 * epoch, staircase=False, momentum_correction=correct
    )
    model = trainer.train(trainer.model(), hvd.DistributedOptimizer(sgd), data, [callback])
    trainer.check(model, reference)


def test_momentum_correction_of_rmsprop(trainer, hvd, keras):
    """With the correction, a step is the new rate times one that does not depend on the rates."""
    steps = []
    for factor in (1, 3):
        model, data = trainer.model(), trainer.data(steps=1)
        model.compile(keras.optimizers.RMSprop(0.01, momentum=0.9), "mse", run_eagerly=True)
        trainer.fit(model, data)
        before = model.get_weights()
        trainer.fit(
            model, data, callbacks=hvd.callbacks.LearningRateScheduleCallback(0.01 * factor, 1)
        )
        steps.append([(a - b) / factor for a, b in zip(model.get_weights(), before, strict=True)])
    assert_close(*steps)


def test_what_the_rate_callbacks_refuse(trainer, hvd, keras):
    warmup, model = hvd.callbacks.LearningRateWarmupCallback, trainer.model()
    with pytest.raises(ValueError, match="initial_lr must be a number"):
        warmup(None)
    with pytest.raises(ValueError, match="multiplier must be a number or a function"):
        hvd.callbacks.LearningRateScheduleCallback(0.1, "half")
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    with pytest.raises(ValueError, match="rather than a schedule"):
        trainer.train(model, keras.optimizers.SGD(schedule), trainer.data(), [warmup(0.1)])
    model.compile(keras.optimizers.SGD(), "mse")
    batches = zip(*(part[:, 0] for part in trainer.data()), strict=True)
    with pytest.raises(ValueError, match="give LearningRateWarmupCallback steps_per_epoch"):
        model.fit((batch for batch in batches), callbacks=[warmup(0.1)], verbose=0)


def test_best_model_checkpoint(trainer, hvd, keras, tmp_path):
    model, data, kept = trainer.model(), trainer.data(steps=1), []
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    best = hvd.callbacks.BestModelCheckpoint("loss", 0, True, "max")
    with pytest.raises(ValueError, match="set the filepath"):
        trainer.fit(model, data, callbacks=[best])
    best.filepath = tmp_path / "best.weights.h5"
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kept.append(model.get_weights()))
    trainer.fit(model, data, epochs=3, callbacks=[best, keep])
    model.load_weights(best.filepath)
    assert_close(model.get_weights(), kept[0], 0)

    of_horovod_keras = hvd.callbacks.BestModelCheckpoint("loss", 0, "min", 5)
    assert (of_horovod_keras.save_weights_only, of_horovod_keras.save_freq) == (False, 5)


@pytest.mark.parametrize("kind", ["current", pytest.param("legacy", marks=only("tf_keras"))])
def test_warmup_of_a_model_that_is_not_built(trainer, hvd, keras, kind):
    def train(*first):
        dense = keras.layers.Dense(2, kernel_initializer="ones")
        sgd = (keras.optimizers.legacy if kind == "legacy" else keras.optimizers).SGD
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.LearningRateWarmupCallback(0.1, 1),
        ]
        model, optimizer = (
            keras.Sequential([*first, dense]),
            hvd.DistributedOptimizer(sgd(1.0, 0.9)),
        )
        return trainer.train(model, optimizer, trainer.data(), callbacks, run_eagerly=bool(first))

    trainer.check(train(), train(keras.Input([3])))
