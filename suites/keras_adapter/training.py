"""Small models, their data, and the reference: plain Keras in one process, on the joined batch."""

import os

import numpy as np

VARIANT = (
    "tf_keras"
    if os.environ.get("TF_USE_LEGACY_KERAS") == "1"
    else os.environ.get("KERAS_BACKEND", "tensorflow")
)
BATCH, FEATURES = 4, 3


def numpy(tensor):
    return np.array((tensor.detach() if hasattr(tensor, "detach") else tensor).numpy())


def values(variables):
    return [numpy(variable) for variable in variables]


def state(optimizer):
    variables = optimizer.variables
    return values(variables() if callable(variables) else variables)


def assert_close(actual, expected, tolerance=2e-5):
    assert len(actual) == len(expected)
    for own, other in zip(actual, expected, strict=True):
        assert np.isfinite(own).all()
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


def assert_identical_on_ranks(world, arrays):
    everyone = world.gather([np.asarray(array).tobytes() for array in arrays])
    assert everyone == everyone[:1] * world.size


def randomise(model, seed):
    generator = np.random.default_rng(seed)
    model.set_weights(
        [generator.uniform(0.1, 1, w.shape) - 0.5 * (w.ndim > 1) for w in model.get_weights()]
    )
    return model


def before_first_update(keras, read):
    class Observer(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 0:
                self.seen = read()

    return Observer()


class Trainer:
    def __init__(self, keras, hvd, world):
        self.keras, self.hvd, self.world = keras, hvd, world

    def data(self, steps=4, seed=0):
        """Inputs and targets, indexed by step, rank and sample."""
        generator = np.random.default_rng(seed)
        shape = (steps, self.world.size, BATCH)
        return [generator.normal(size=(*shape, n)).astype("float32") for n in (FEATURES, 2)]

    def model(self, *middle, seed=0, cls=None):
        layers = self.keras.layers
        outputs = inputs = self.keras.Input((FEATURES,))
        for layer in (layers.Dense(3, "tanh"), *middle, layers.Dense(2)):
            outputs = layer(outputs)
        return randomise((cls or self.keras.Model)(inputs, outputs), seed)

    def fit(self, model, data, **options):
        """On this rank's share."""
        x, y = (part[:, self.world.rank].reshape(-1, *part.shape[3:]) for part in data)
        return model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0, **options)

    def train(self, model, optimizer, data, callbacks=None, **options):
        model.compile(optimizer, "mse", **options)
        self.fit(model, data, callbacks=callbacks)
        return model

    def reference(self, model, optimizer, data, window=1):
        """`window` consecutive steps are joined as well."""
        model.compile(optimizer, "mse", run_eagerly=True)
        for first in range(0, len(data[0]) - window + 1, window):
            batch = (p[first : first + window].reshape(-1, *p.shape[3:]) for p in data)
            model.train_on_batch(*batch)
        return model

    def check(self, model, reference, tolerance=2e-5):
        assert_identical_on_ranks(self.world, model.get_weights())
        assert_close(model.get_weights(), reference.get_weights(), tolerance)

    def gradients(self, model, x, y, variables=None, training=True):
        """Of the mean squared error, by the backend's own means."""
        variables = model.trainable_weights if variables is None else variables
        if VARIANT == "torch":
            import torch

            loss = (model(x, training=training) - torch.as_tensor(y)).square().mean()
            return list(torch.autograd.grad(loss, [v.value for v in variables], allow_unused=True))
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=training) - y))
        return tape.gradient(loss, variables)

    def step(self, model, optimizer, x, y, variables=None):
        variables = model.trainable_weights if variables is None else variables
        gradients = self.gradients(model, x, y, variables)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def loop(self, model, optimizer, data, step=None):
        for x, y in zip(*(part[:, self.world.rank] for part in data), strict=True):
            (step or self.step)(model, optimizer, x, y)
        return model

    def variable(self, value):
        value = np.asarray(value, "float32")
        return (self.keras.backend.variable if VARIANT == "tf_keras" else self.keras.Variable)(
            value
        )

    def tensor(self, value):
        value = np.asarray(value, "float32")
        if VARIANT == "tf_keras":
            return self.keras.backend.constant(value)
        return self.keras.ops.convert_to_tensor(value)
