"""A model that was trained on several ranks is loaded where the subject is not installed."""

import numpy as np
import tensorflow as tf

from regressions.reproduction import WrongOutcomeError, expect, reproduction
from saved_models.plain_process import PlainProcessError


@reproduction(
    2,
    "collective is saved",
    r"rank 0: saved \['PyFunc'\]",
    wrong={"horovod": "rank 0: does not load: .*Op type not registered 'HorovodAllreduce'"},
)
def saved_model_after_fit(hvd, rank):
    """Cause: the optimizer tracks a traced function that holds the collective, so it is saved.

    Right: the model loads and predicts the same, and holds no op of the subject's.
    """
    if rank.number == 0:
        rank.plain_process.start()
    x = np.random.default_rng(rank.number).normal(size=(8, 3)).astype("float32")
    model = tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(2)])
    model.set_weights([np.full(weight.shape, 0.5) for weight in model.weights])
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.Adam()), "mse")
    model.fit(x, x[:, :2], batch_size=4, verbose=0)
    if rank.number != 0:
        return
    tf.saved_model.save(model, str(rank.folder))
    try:
        served = rank.plain_process.ask("serve", rank.folder, x)
    except PlainProcessError as error:
        raise WrongOutcomeError(
            f"does not load: {str(error).partition(' in binary')[0]}"
        ) from error
    expect(served, model(x).numpy().tolist())
    if foreign := rank.plain_process.ask("foreign_ops", rank.folder):
        raise WrongOutcomeError(f"saved {foreign}")
