"""Times a small allreduce in a TensorFlow graph.

    hvdrun -np 2 python suites/tensorflow_adapter/graph_overhead.py

A function holds a chain of allreduces, each of which needs the one before. The time for each is
what the chain takes beyond a chain of one. Its overhead is that time, less the time of the same
allreduce on a NumPy array. The contenders take turns, so that a noisy machine slows them alike. A
turn's time is that of its slowest rank, and the figures are medians over the turns.
"""

import argparse
import statistics
import time

import numpy as np
import tensorflow as tf

import hvdlib
import hvdlib.tensorflow as hvd

LENGTH = 100


def chain(link, length):
    @tf.function
    def run(tensor):
        for _ in range(length):
            tensor = link(tensor)
        return tensor

    return run


def through_python(tensor):
    return tf.numpy_function(hvdlib.allreduce, [tensor], tensor.dtype)


def turn(function, argument, calls):
    function(argument)
    hvdlib.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        function(argument)
    microseconds = (time.perf_counter() - start) / calls * 1e6
    return float(hvdlib.allreduce(np.array(microseconds), op=hvdlib.Max))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--elements", type=int, default=2)
    parser.add_argument("--turns", type=int, default=31)
    parser.add_argument("--threads", type=int, default=1, help="inter-op threads; 0 for all cores")
    options = parser.parse_args()
    tf.config.threading.set_inter_op_parallelism_threads(options.threads)
    hvd.init()

    array = np.ones(options.elements, np.float32)
    tensor = tf.constant(array)
    contenders = {
        "array": (hvdlib.allreduce, array, 200),
        "eager": (hvd.allreduce, tensor, 50),
        "no op": (chain(tf.negative, 1), tensor, 30),
        "one": (chain(hvd.allreduce, 1), tensor, 30),
        "chain": (chain(hvd.allreduce, LENGTH + 1), tensor, 5),
        "python": (chain(through_python, LENGTH + 1), tensor, 1),
    }
    turns = [{name: turn(*how) for name, how in contenders.items()} for _ in range(options.turns)]
    took = {name: statistics.median(times[name] for times in turns) for name in contenders}
    each = (took["chain"] - took["one"]) / LENGTH
    rows = {
        "On a NumPy array": took["array"],
        "On an eager tensor": took["eager"],
        "Each, in a chain in a graph": each,
        "  of which overhead": each - took["array"],
        "Alone in a function, beyond tf.negative": took["one"] - took["no op"],
        "Each, in a chain of tf.numpy_function": (took["python"] - took["one"]) / LENGTH,
    }
    if hvd.rank() == 0:
        print(f"Allreduce of {array.nbytes} bytes, {hvd.size()} ranks, TensorFlow {tf.__version__}")
        for label, microseconds in rows.items():
            print(f"{label:42}{microseconds:8.1f} µs")


if __name__ == "__main__":
    main()
