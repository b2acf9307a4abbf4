"""The results of the collectives, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from collectives.oracle import (
    DTYPES,
    OPS,
    SHAPES,
    everyones,
    exchanged,
    numbers,
    ops_for,
    reduced,
    share,
)
from collectives.sparse import integer_slices
from tensorflow_adapter.modes import (
    assert_all_close,
    assert_all_equal,
    each_mode,
    eager_and_graphs,
    run,
)

pytestmark = pytest.mark.ranks(3)


@each_mode
def test_allreduce_of_every_dtype_and_op(hvd, world, mode):
    inputs = {dtype: everyones(dtype, (5, 3), world.size) for dtype in DTYPES}

    def function(*tensors):
        pairs = zip(DTYPES, tensors, strict=True)
        return [[hvd.allreduce(x, op=op) for op in ops_for(d).values()] for d, x in pairs]

    assert_all_equal(
        run(mode, function, *(inputs[dtype][world.rank] for dtype in DTYPES)),
        [[reduced(inputs[dtype], op) for op in ops_for(dtype).values()] for dtype in DTYPES],
    )


@each_mode
@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_groups_of_every_shape(hvd, world, mode):
    shapes = [*SHAPES, (300, 301)]
    inputs = [everyones("float32", shape, world.size) for shape in shapes]

    def function(*tensors):
        return {
            "sum": hvd.grouped_allreduce(tensors, op=hvd.Sum),
            "gathered": hvd.grouped_allgather(tensors),
            "scattered": hvd.grouped_reducescatter(tensors[1:], op=hvd.Sum),
            "root's": [hvd.broadcast(tensor, 1) for tensor in tensors],
            "unharmed": tensors,
        }

    own = [arrays[world.rank] for arrays in inputs]
    sums = [reduced(arrays, hvd.Sum) for arrays in inputs]
    expected = {
        "sum": sums,
        "gathered": [np.concatenate(list(map(np.atleast_1d, arrays))) for arrays in inputs],
        "scattered": [share(total, world.rank, world.size) for total in sums[1:]],
        "root's": [arrays[1] for arrays in inputs],
        "unharmed": own,
    }
    assert_all_equal(run(mode, function, *own), expected)


@eager_and_graphs
def test_every_dtype_moves_in_uneven_parts(hvd, world, mode):
    splits = [[0, 0, 0], [2, 0, 1], [1, 3, 1]]  # the last rank keeps a row back
    inputs = {d: [numbers(d, (3 * r, 2), r) for r in range(world.size)] for d in DTYPES}

    def function(counts, *tensors):
        return [
            [hvd.allgather(x), hvd.alltoall(x, counts), hvd.alltoall(x), hvd.broadcast(x[:0], 0)]
            for x in tensors
        ]

    expected = [
        [
            np.concatenate(arrays),
            (exchanged(arrays, splits, world.rank), np.int32(splits)[:, world.rank]),
            exchanged(arrays, [[r] * 3 for r in range(3)], world.rank),
            arrays[0],
        ]
        for arrays in inputs.values()
    ]
    own = [arrays[world.rank] for arrays in inputs.values()]
    assert_all_equal(run(mode, function, np.int32(splits[world.rank]), *own), expected)


@eager_and_graphs
def test_scale_factors_and_reducescatter_ops(hvd, world, mode):
    floats, integers = everyones("float64", (4, 2), 3), everyones("int32", (4, 2), 3)
    scales = {"prescale_factor": 0.5, "postscale_factor": 0.75}

    def function(*tensors):
        return [
            [hvd.allreduce(x, op=op, **scales), hvd.reducescatter(x, op=op, **scales)]
            for x in tensors
            for op in OPS.values()
        ]

    wholes = [reduced(x, op, 0.5, 0.75) for x in (floats, integers) for op in OPS.values()]
    assert_all_equal(
        run(mode, function, floats[world.rank], integers[world.rank]),
        [[whole, share(whole, world.rank, 3)] for whole in wholes],
    )


@eager_and_graphs
def test_a_factor_keeps_all_its_digits(hvd, mode):
    result = run(mode, lambda x: hvd.allreduce(x, op=hvd.Max, postscale_factor=0.1), 1.0)
    assert_all_equal(result, np.float64(0.1))


@eager_and_graphs
def test_defaults_and_values_that_are_no_tensors(hvd, world, mode):
    def function():
        with pytest.warns(DeprecationWarning, match="average") as warned:
            old = [hvd.allreduce(float(world.rank), average=flag) for flag in (True, False)]
        assert {w.filename for w in warned if "average" in str(w.message)} == {__file__}
        variable = tf.Variable([world.rank]) if mode != "function" else [world.rank]
        return [*old, hvd.allreduce(variable), hvd.reducescatter(np.full(3, world.rank * 2.0))]

    expected = [np.float32(1), np.float32(3), np.int32([1]), np.float64([2])]
    assert_all_equal(run(mode, function), expected)
    assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []
    assert hvd.grouped_reducescatter([]) == []


@eager_and_graphs
@pytest.mark.parametrize(("name", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_compression(hvd, world, mode, name, dtype):
    how = {"op": hvd.Max, "compression": getattr(hvd.Compression, name)}
    thirds, large = np.float32([1, 2, 4]) / 3, np.int32([2**30 + 1] * 3)

    def function(*tensors):
        return hvd.grouped_allreduce(tensors, **how), hvd.grouped_reducescatter(tensors, **how)

    wholes = [thirds.astype(dtype).astype("float32"), large]
    assert_all_equal(
        run(mode, function, thirds - world.rank, large - world.rank),
        (wholes, [share(whole, world.rank, 3) for whole in wholes]),
    )


@each_mode
@pytest.mark.parametrize("op", ["Average", "Sum"])
def test_indexed_slices_stay_sparse(hvd, world, mode, op):
    indices = [np.int64([4, 1][:rank]) for rank in range(3)]
    values = [numbers("float32", (rank, 2), rank) * 3 for rank in range(3)]

    def function(values, indices):
        slices = tf.IndexedSlices(values, indices, tf.constant([6, 2]))
        alone = hvd.allreduce(slices, op=OPS[op])
        first, dense, last = hvd.grouped_allreduce([slices, [3.0], slices], op=OPS[op])
        return [[s.values, s.indices, s.dense_shape] for s in (alone, first, last)], dense

    divisor = 3 if op == "Average" else 1
    parts = [np.concatenate(values) / divisor, np.concatenate(indices), np.int32([6, 2])]
    assert_all_close(
        run(mode, function, values[world.rank], indices[world.rank]),
        ([parts] * 3, np.float32([9 / divisor])),
    )


@each_mode
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_an_average_of_integer_slices_equals_the_dense_one(hvd, world, mode, dtype):
    inputs, expected = integer_slices(dtype, world.size)

    def function(indices, values):
        return hvd.allreduce(tf.IndexedSlices(values, indices, tf.constant(expected.shape)))

    assert_all_equal(run(mode, function, *inputs[world.rank]), expected)


@eager_and_graphs
def test_process_sets(hvd, world, mode, outer_ranks):
    inputs = [numbers("float32", (4, 2), rank) for rank in (0, 2)]
    within = {"process_set": outer_ranks}

    def function(x):
        return [
            hvd.allreduce(x, **within),
            hvd.allgather(x, **within),
            hvd.broadcast(x, 2, **within),
            hvd.alltoall(x, **within),
            hvd.reducescatter(x, **within),
        ]

    if world.rank != 1:
        index, mean = world.rank // 2, reduced(inputs, hvd.Average)
        parts = exchanged(inputs, [[2, 2]] * 2, index)
        expected = [mean, np.concatenate(inputs), inputs[1], parts, share(mean, index, 2)]
        assert_all_equal(run(mode, function, inputs[index]), expected)


@eager_and_graphs
def test_queries(hvd, world, mode, outer_ranks):
    number = outer_ranks.process_set_id

    def function():
        sizes = [hvd.size_op(), hvd.size_op(number, "members"), hvd.local_size_op()]
        included = [hvd.process_set_included_op(n) for n in (0, number, 99)]
        return [*sizes, hvd.rank_op(), hvd.local_rank_op(name="here"), *included]

    expected = [3, 2, 3, world.rank, world.rank, 1, world.rank != 1, -3]
    assert_all_equal(run(mode, function), list(np.int32(expected)))


@eager_and_graphs
def test_join(hvd, world, mode):
    """Rank r has r batches."""
    means = [run(mode, hvd.allreduce, np.float32(3)) for _ in range(world.rank)]
    assert means == [2, 1][: world.rank]
    assert_all_equal(run(mode, hvd.join), np.int32(2))


def test_join_keeps_its_place_in_a_function(hvd, world):
    def function(x):
        before = [hvd.allreduce(x, name=f"batch {n}") for n in range(world.rank)]
        return before, hvd.join(), hvd.allreduce(x, name="after")

    before, _, after = run("function", function, np.float32(3))
    assert (before, after) == ([2, 1][: world.rank], 3)


@pytest.mark.ranks(2)
@eager_and_graphs
def test_adasum(hvd, world, mode):
    a, b = everyones("float64", (7,), 2)
    expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
    result = run(mode, lambda x: hvd.allreduce(x, op=hvd.Adasum), [a, b][world.rank])
    assert_all_close(result, expected, 1e-12)


@pytest.mark.ranks(1)
def test_static_shapes_hold_for_any_number_of_ranks(hvd):
    def function(x):
        moved = [hvd.allgather(x), hvd.reducescatter(x), *hvd.alltoall(x, [4])]
        return [hvd.allreduce(x), hvd.broadcast(x, 0), *moved, hvd.size_op(), hvd.join()]

    def shapes(shape):
        traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))
        return [tensor.shape for tensor in traced.structured_outputs]

    rows, unknown = [None, 2], tf.TensorShape(None)
    assert shapes([4, 2]) == [[4, 2], [4, 2], rows, rows, rows, [None], [], []]
    assert shapes(None) == [*[unknown] * 5, [None], [], []]


def test_a_large_eager_result_is_a_tensor_of_its_own(hvd, world):
    tensors = [tf.fill([1 << 15], float(world.rank + step)) for step in range(3)]
    means = [hvd.allreduce(tensor) for tensor in tensors]
    assert_all_equal(means, [np.full(1 << 15, step + 1, "float32") for step in range(3)])


def test_horovods_submodules_and_a_compressor_of_the_programs_own(hvd, world):
    from hvdlib.tensorflow.sync_batch_norm import SyncBatchNormalization

    class Rounding(hvd.compression.Compressor):
        compress = staticmethod(lambda tensor: (tf.round(tensor), None))
        decompress = staticmethod(hvd.compression.NoneCompressor.decompress)

    assert hvd.mpi_ops.allreduce(world.rank + 0.9, compression=Rounding) == 2
    assert hvd.mpi_ops._allreduce(world.rank + 1) == 6
    assert hvd.functions.broadcast_variables is hvd.broadcast_variables
    assert hvd.compression.FP16Compressor is hvd.Compression.fp16
    assert SyncBatchNormalization is hvd.SyncBatchNormalization
