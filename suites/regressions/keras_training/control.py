"""A toy with the part of Horovod's Keras API that these reproductions use, and one fault of choice.

It communicates through `gather`, the harness's own channel.
"""

import numpy as np
import tensorflow as tf

FAULTS = {
    "collective is saved": "the optimizer tracks the traced function that reduces",
    "late broadcast": "the callback broadcasts after the first batch",
    "slots are shared": "the callback broadcasts the optimizer state of local variables",
    "unweighted moments": "batch statistics are a plain average over ranks",
    "mean of squares": "the variance is a difference of two float32 averages",
}


def among(variable, variables):
    return any(variable is other for other in variables)


class Control:
    """One rank's `hvd`. `fault` is a key of FAULTS, or None."""

    def __init__(self, gather, size, fault):
        if fault is not None and fault not in FAULTS:
            raise ValueError(f"the control has no fault {fault!r}")
        self._gather, self._size, self._fault = gather, size, fault

    def DistributedOptimizer(self, optimizer):
        local = []

        def total(flat):
            return tf.numpy_function(lambda mine: sum(self._gather(mine)), [flat], tf.float32)

        if self._fault == "collective is saved":
            total = tf.function(total, input_signature=[tf.TensorSpec([None])])

        class Distributed(type(optimizer)):
            def register_local_var(_, variable):
                local.append(variable)

            def apply_gradients(_, pairs, **options):
                pairs = list(pairs)
                shared = [gradient for gradient, v in pairs if not among(v, local)]
                flat = total(tf.concat([tf.reshape(gradient, [-1]) for gradient in shared], 0))
                sums = iter(tf.split(flat, [gradient.shape.num_elements() for gradient in shared]))
                pairs = [
                    ((g if among(v, local) else tf.reshape(next(sums), g.shape)) / self._size, v)
                    for g, v in pairs
                ]
                return super().apply_gradients(pairs, **options)

        distributed = Distributed.from_config(optimizer.get_config())
        distributed.total = total
        return distributed

    def BroadcastGlobalVariablesCallback(self, root_rank, local_variables):
        def broadcast(*_, **__):
            weights = callback.model.trainable_variables
            slots = getattr(callback.model.optimizer, "momentums", [])
            chosen = [weight for weight in weights if not among(weight, local_variables)]
            chosen += [
                slot
                for slot, weight in zip(slots, weights, strict=False)
                if among(weight, chosen) or self._fault == "slots are shared"
            ]
            for variable in chosen:
                variable.assign(self._gather(variable.numpy())[root_rank])

        moment = "on_train_batch_end" if self._fault == "late broadcast" else "on_train_begin"
        callback = tf.keras.callbacks.LambdaCallback(**{moment: broadcast})
        return callback

    def SyncBatchNormalization(self, epsilon):
        def average(tensor):
            if self._fault == "unweighted moments":
                return sum(self._gather(tf.reduce_mean(tensor, 0).numpy())) / self._size
            return np.concatenate(self._gather(tensor.numpy())).mean(0)

        def normalise(x, training):
            mean = average(x)
            if self._fault == "mean of squares":
                variance = average(x * x) - mean * mean
            else:
                variance = average((x - mean) ** 2)
            return (x - mean) / tf.sqrt(variance + epsilon)

        return normalise
