"""Every collective on CuPy arrays gives NumPy's answer, over NCCL and through the host."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import hvdlib as hvd
from collectives.oracle import (
    DTYPES,
    assert_equal,
    assert_same_bits,
    bit_patterns,
    everyones,
    exchanged,
    ops_for,
    reduced,
    share,
)
from gpu.rank import fetched, is_simulated, route, start, usable

pytestmark = pytest.mark.ranks(1)

ROUTES = pytest.mark.parametrize(
    ("size", "via", "backend"),
    [(1, "plain", "auto"), (3, "plain", "auto"), (3, "plain", "shm"), (2, "mpirun", "mpi")],
    ids=["alone", "nccl", "host-shm", "host-mpi"],
)


def assert_close(actual, expected, case):
    """NCCL rounds after each step, in the tensor's dtype. Inputs are at most 3 in size."""
    if expected.dtype.kind in "biu":
        return assert_equal(actual, expected, case)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
    step = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "complex64": 2**-23}
    limit = 4 * step.get(expected.dtype.name, 2**-52)
    wide = "complex128" if expected.dtype.kind == "c" else "float64"
    return np.testing.assert_allclose(
        actual.astype(wide), expected.astype(wide), limit, limit, err_msg=str(case)
    )


@ROUTES
def test_reductions(on_gpus, size, via, backend):
    def program(rank):
        cupy, cases, results = start(), [], []
        for dtype in usable(DTYPES):
            scales = [(1, 1)] if dtype == "bool" else [(1, 1), (0.5, 1), (0.25, 8)]
            inputs = everyones(dtype, (7, 3), size)
            own = cupy.asarray(inputs[rank])
            for (label, op), (pre, post) in itertools.product(ops_for(dtype).items(), scales):
                how = {"op": op, "prescale_factor": pre, "postscale_factor": post}
                handles = [hvd.allreduce_async(own, **how)]
                if pre == 1:
                    handles.append(hvd.reducescatter_async(own, **how))
                    handles.append(hvd.allreduce_async_(own.copy(), **how))
                cases.append(((dtype, label, pre), reduced(inputs, op, pre, post), handles))
        for case, expected, handles in cases:
            wanted = [expected, share(expected, rank, size), expected]
            for handle, want in zip(handles, wanted, strict=False):
                result = fetched(hvd.synchronize(handle))
                assert_close(result, want, case)
                results += [result] if want is expected else []
        return [result.tobytes() for result in results]

    # NCCL also scales for a rank that is alone.
    first, *others = on_gpus(
        program, size, via, uses_nccl=backend == "auto", backend=backend
    ).succeed()
    assert all(other == first for other in others)


@ROUTES
def test_movement(on_gpus, size, via, backend):
    def program(rank):
        cupy = start()
        for dtype, rest in itertools.product(["bool", "int16", "complex128"], [(), (0,), (2, 3)]):
            for rows in [(6, 6, 6), (7, 9, 12), (0, 6, 0), (0, 0, 0)]:
                case = (dtype, rest, rows)
                inputs = [bit_patterns(dtype, (rows[r], *rest), r) for r in range(size)]
                own = cupy.asarray(inputs[rank])
                assert_same_bits(fetched(hvd.allgather(own)), np.concatenate(inputs), case)
                splits = [
                    [(r + to) % 3 if rows[r] else 0 for to in range(size)] for r in range(size)
                ]
                result, received = hvd.alltoall(own, splits[rank])
                assert_same_bits(fetched(result), exchanged(inputs, splits, rank), case)
                assert received.tolist() == [counts[rank] for counts in splits]
            for root in range(size):
                inputs = [bit_patterns(dtype, rest, r) for r in range(size)]
                own = cupy.asarray(inputs[rank])
                assert_same_bits(fetched(hvd.broadcast(own, root)), inputs[root])
                assert_same_bits(fetched(hvd.broadcast_(own, root)), inputs[root])
        for rows in (0, 1, 6):
            inputs = everyones("int32", (rows, 2), size)
            result = hvd.reducescatter(cupy.asarray(inputs[rank]), op=hvd.Sum)
            assert_equal(fetched(result), share(reduced(inputs, hvd.Sum), rank, size))

    on_gpus(program, size, via, backend=backend).succeed()


@ROUTES
def test_results_go_to_out(on_gpus, size, via, backend):
    def program(rank):
        cupy = start()
        inputs = everyones("int32", (6, 2), size)
        total, joined = reduced(inputs, hvd.Sum), np.concatenate(inputs)
        own = cupy.asarray(inputs[rank])
        for function, options, expected in [
            (hvd.allreduce, {"op": hvd.Sum}, total),
            (hvd.reducescatter, {"op": hvd.Sum}, share(total, rank, size)),
            (hvd.allgather, {}, joined),
            (hvd.alltoall, {}, exchanged(inputs, [[6 // size] * size] * size, rank)),
        ]:
            for step in (1, 2):
                out = cupy.asarray(np.zeros((len(expected) * step, 2), "int32"))[::step]
                assert function(own, out=out, **options) is out
                assert_equal(fetched(out), expected)
            with pytest.raises(ValueError, match="out is in host memory, but the tensor is on GPU"):
                function(own, name="refused", out=expected.copy())
        whole = cupy.asarray(np.tile(inputs[rank], (size, 1)))
        hvd.synchronize(hvd.allgather_async(whole[6 * rank : 6 * rank + 6], out=whole))
        with pytest.raises(ValueError, match="but the result is"):
            hvd.allgather(own, out=whole[1:])
        assert_equal(fetched(whole), joined)

    on_gpus(program, size, via, backend=backend).succeed()


@ROUTES
def test_tensors_of_many_chunks(on_gpus, size, via, backend):
    def program(rank):
        cupy, count = start(), 1_700_003
        inputs = [np.arange(count, dtype="int32") * (r + 1) for r in range(size)]
        own, total = cupy.asarray(inputs[rank]), sum(inputs)
        assert_equal(fetched(hvd.allreduce(own, op=hvd.Sum)), total)
        assert_equal(fetched(hvd.reducescatter(own, op=hvd.Sum)), share(total, rank, size))
        assert_equal(fetched(hvd.broadcast(own, size - 1)), inputs[-1])
        lengths = [count, 5, count // 2][:size]
        gathered = np.concatenate([array[:n] for array, n in zip(inputs, lengths, strict=True)])
        assert_equal(fetched(hvd.allgather(own[: lengths[rank]])), gathered)
        splits = [np.roll([1_200_001, 0, 400_000][:size], r).tolist() for r in range(size)]
        assert_equal(fetched(hvd.alltoall(own, splits[rank])[0]), exchanged(inputs, splits, rank))
        # Fused, so that chunks begin and end within tensors.
        cuts = list(itertools.pairwise([0, 3, 600_000, 600_000, 1_300_001, count]))
        hvd.grouped_allreduce_([own[begin:end] for begin, end in cuts], op=hvd.Sum)
        assert_equal(fetched(own), total)

    on_gpus(program, size, via, backend=backend).succeed()


def test_what_nccl_would_get_wrong_is_right(on_gpus):
    def program(rank):
        cupy = start()

        def result(values, dtype, **how):
            return fetched(hvd.allreduce(cupy.asarray(np.array([values[rank]], dtype)), **how))[0]

        assert result([60000, 60000], "float16") == 60000
        assert result([2_000_000_000] * 2, "int32") == 2_000_000_000
        assert np.isnan(result([1, np.nan], "float32", op=hvd.Max))
        assert np.isnan(result([np.nan, 1], "float32", op=hvd.Min))
        assert result([60000, -59008], "float16", op=hvd.Sum, postscale_factor=2) == 1984
        tiny = result([32768, 32768], "float16", op=hvd.Sum, postscale_factor=1e-7)
        assert tiny == np.float16(65536e-7)

    on_gpus(program, 2).succeed()


def test_16_bits_neither_overflow_on_the_way_nor_get_a_biased_average(on_gpus):
    def program(rank):
        cupy = start()

        def results(values, dtype, **how):
            # Each order of the ranks, so that one of them starts with the two that overflow.
            own = cupy.asarray(np.roll(np.array(values, dtype), rank))
            both = hvd.allreduce(own, **how), hvd.reducescatter(own, **how)
            return {float(value) for result in both for value in fetched(result)}

        assert results([60000, 60000, -60000], "float16", op=hvd.Sum) == {60000}
        assert results([512, 512, 2**-10], "float16", op=hvd.Product) == {256}
        for dtype in usable(["float16", np.dtype(ml_dtypes.bfloat16)]):
            for value in range(129, 256, 7):
                assert results([value] * 3, dtype) == {value}
        halves, pair = cupy.asarray(np.ones(3, "float16")), hvd.add_process_set([0, 1])
        assert route(hvd.allreduce, halves, op=hvd.Sum, prescale_factor=0.25) == {"ncclAllReduce"}
        if pair.included():
            assert route(hvd.allreduce, halves, op=hvd.Sum, process_set=pair) == {"ncclAllReduce"}

    on_gpus(program, 3).succeed()


def test_adasum_sees_the_whole_tensor(on_gpus):
    def program(rank):
        cupy = start()
        a, b = (np.random.default_rng(r).normal(np.linspace(-r, 1, 700_000)) for r in range(2))
        expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
        result = hvd.allreduce(cupy.asarray([a, b][rank]), op=hvd.Adasum)
        np.testing.assert_allclose(fetched(result), expected, atol=1e-12)

    on_gpus(program, 2, uses_nccl=False).succeed()


def test_views_compression_and_a_group_too_large_for_one_nccl_group(on_gpus):
    def program(rank):
        cupy = start()
        inputs = everyones("float32", (50, 42), 2)
        own, expected = cupy.asarray(inputs[rank]), inputs[rank].copy()
        average = reduced(inputs, hvd.Average)
        assert_equal(fetched(hvd.allreduce(own.T)), average.T)
        assert_equal(fetched(hvd.allreduce(own, compression=hvd.Compression.fp16)), average)
        singles = [own[row, column : column + 1] for row in range(50) for column in range(42)]
        results = hvd.grouped_allreduce(singles)
        assert_equal(np.concatenate(list(map(fetched, results))), average.ravel())
        hvd.synchronize(hvd.allreduce_async_(own[::2, 1::3]))
        expected[::2, 1::3] = average[::2, 1::3]
        assert_equal(fetched(own), expected)

    on_gpus(program, 2).succeed()


def test_a_rank_that_has_joined_needs_no_gpu(on_gpus):
    def program(rank):
        cupy = start()
        if rank != 1:
            own = cupy.asarray(np.full(700_000, rank + 1.0))
            assert_equal(fetched(hvd.allreduce(own, op=hvd.Sum)), np.full(700_000, 4.0))
            assert_equal(fetched(hvd.allgather(own[:1])), np.array([1.0, 3.0]))
            assert_equal(fetched(hvd.broadcast(own, 2)), np.full(700_000, 3.0))
        hvd.join()
        assert fetched(hvd.allreduce(cupy.asarray(np.ones(1)), op=hvd.Sum)) == 3

    on_gpus(program, 3).succeed()


@pytest.mark.gpu
@pytest.mark.skipif(is_simulated(), reason="the simulation keeps its GPUs' memory on the host")
@pytest.mark.parametrize(("backend", "way"), [("auto", "ncclAllReduce"), ("shm", "host")])
def test_more_elements_than_an_int_can_count(hardware, backend, way):
    def program(rank):
        cupy = start()
        tensor = cupy.full(2**31 + 5, rank + 1, "uint8")
        tensor[-1] = 10 * (rank + 1)
        assert route(hvd.allreduce_, tensor, op=hvd.Sum) == {way}
        assert [int(tensor[:-1].min()), int(tensor[:-1].max()), int(tensor[-1])] == [3, 3, 30]

    hardware(program, 2, backend=backend).succeed()


@pytest.mark.parametrize("backend", ["auto", "shm"])
def test_rooted_collectives_and_messages(on_gpus, backend):
    def program(rank):
        cupy = start()
        # The last takes several steps through the host.
        for length in (0, 7, 1_700_003):
            inputs = everyones("float32", (length,), 3)
            own = cupy.asarray(inputs[rank])
            total, rows = hvd.reduce(own, 1, op=hvd.Sum), hvd.gather(own, 1)
            if rank == 1:
                assert_equal(fetched(total), reduced(inputs, hvd.Sum))
                assert_equal(fetched(rows), np.concatenate(inputs))
            assert_equal(fetched(hvd.scatter(own, 2)), share(inputs[2], rank, 3))
            received = cupy.empty(length, "float32")
            receiving = hvd.recv_async(received)
            hvd.send(own, (rank + 1) % 3)
            assert hvd.synchronize(receiving) == (rank - 1) % 3
            assert_equal(fetched(received), inputs[rank - 1])

    on_gpus(program, 3, backend=backend).succeed()
