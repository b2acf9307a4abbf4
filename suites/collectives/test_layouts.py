"""Inputs that are not plain, writable, C-ordered arrays."""

import numpy as np
import pytest

from collectives.oracle import EVERY_PATH, assert_equal, everyones, exchanged, reduced, share

pytestmark = pytest.mark.ranks(1, 3)


def strided(array):
    view = np.zeros((len(array) * 2, array.shape[1] * 3), array.dtype)[::2, 1::3]
    view[...] = array
    return view


def backwards(array):
    return array[::-1, ::-1].copy()[::-1, ::-1]


def unaligned(array):
    view = np.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def record_field(array):
    records = np.zeros(array.shape, [("tag", "uint8"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


class Subclass(np.ndarray):
    pass


def subclassed(array):
    return array.copy().view(Subclass)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


WRITABLE = [
    strided,
    backwards,
    np.asfortranarray,
    unaligned,
    record_field,
    byte_swapped,
    subclassed,
]
CASES = [("int16", 6), ("float16", 6), ("float32", 6), ("complex128", 6), ("float64", 1200)]


@EVERY_PATH
def test_every_collective_reads_every_layout(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    rank, size = hvd.rank(), hvd.size()
    layouts = [*WRITABLE, read_only]
    for dtype, rows in CASES:
        inputs = everyones(dtype, (rows, 5), size)
        total = reduced(inputs, hvd.Sum)
        for turn in range(len(layouts)):
            layout = layouts[(turn + rank) % len(layouts)]
            own, case = layout(inputs[rank]), (dtype, layout.__name__)
            assert_equal(hvd.allreduce(own, op=hvd.Sum), total, case)
            assert_equal(hvd.reducescatter(own, op=hvd.Sum), share(total, rank, size), case)
            assert_equal(hvd.allgather(own), np.concatenate(inputs), case)
            assert_equal(hvd.broadcast(own, size - 1), inputs[-1], case)
            assert_equal(
                hvd.alltoall(own), exchanged(inputs, [[rows // size] * size] * size, rank), case
            )
            assert np.array_equal(own, inputs[rank]), case


@EVERY_PATH
def test_in_place_forms_write_through_every_layout(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for dtype, rows in CASES:
        inputs = everyones(dtype, (rows, 5), hvd.size())
        total = reduced(inputs, hvd.Sum)
        for layout in WRITABLE:
            a, b, c, d, e = (layout(inputs[hvd.rank()]) for _ in range(5))
            assert hvd.allreduce_(a, op=hvd.Sum) is a
            assert hvd.synchronize(hvd.allreduce_async_(b, op=hvd.Sum)) is b
            assert hvd.grouped_allreduce_([c], op=hvd.Sum)[0] is c
            assert hvd.broadcast_(d, 0) is d
            assert hvd.synchronize(hvd.broadcast_async_(e, 0)) is e
            for result, expected in zip(
                [a, b, c, d, e], [total] * 3 + [inputs[0]] * 2, strict=True
            ):
                assert_equal(np.array(result, dtype), expected, (dtype, layout.__name__))


@EVERY_PATH
def test_writing_in_place_spares_the_neighbouring_memory(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for count in (0, 1, 63, 65, 40_001):
        for window in (slice(67, 67 + count), slice(67, 67 + 2 * count, 2)):
            memory = np.full(2 * count + 200, 100 + hvd.rank(), "uint8")
            expected = memory.copy()
            expected[window] = 100
            hvd.allreduce_(memory[window], op=hvd.Min)
            assert_equal(memory, expected, window)
            memory[window] = 100 + hvd.rank()
            hvd.broadcast_(memory[window], 0)
            assert_equal(memory, expected, window)


def test_writing_into_a_read_only_array_is_refused(hvd):
    for array in (read_only(np.ones(4)), np.broadcast_to(1.0, (2, 2))):
        for function in (hvd.allreduce_, hvd.allreduce_async_):
            with pytest.raises(ValueError, match="read-only"):
                function(array)
        for function in (hvd.broadcast_, hvd.broadcast_async_):
            with pytest.raises(ValueError, match="read-only"):
                function(array, 0)
        for function in (hvd.grouped_allreduce_, hvd.grouped_allreduce_async_):
            with pytest.raises(ValueError, match="read-only"):
                function([np.ones(1), array])
        assert_equal(hvd.allreduce(array), np.ones(array.shape))


def test_a_scalar_array_is_written_in_place(hvd):
    vector = np.full(3, hvd.rank())
    hvd.allreduce_(vector[1, ...], op=hvd.Max)
    assert vector.tolist() == [hvd.rank(), hvd.size() - 1, hvd.rank()]


def test_scalars_lists_and_buffers_are_taken_as_arrays(hvd):
    def values(rank):
        return [rank, rank / 2, np.float16(rank), [[rank, 1]], memoryview(bytes([rank, 7])), True]

    for own, last in zip(values(hvd.rank()), values(hvd.size() - 1), strict=True):
        assert_equal(hvd.allreduce(own, op=hvd.Max), np.asarray(last), own)


def test_a_read_only_file_mapping_is_reduced(start, tmp_path):
    hvd = start(pull_threshold=1)
    inputs = everyones("float32", (30_000,), hvd.size())
    path = tmp_path / f"{hvd.rank()}.npy"
    np.save(path, inputs[hvd.rank()])
    assert_equal(hvd.allreduce(np.load(path, mmap_mode="r")), reduced(inputs, hvd.Average))


def test_different_spellings_of_one_dtype_match(hvd):
    own = np.ones(3, [np.longlong, np.int64][hvd.rank() % 2])
    assert hvd.allreduce(own, op=hvd.Sum).tolist() == [hvd.size()] * 3


def test_any_nonzero_byte_is_a_true_boolean(hvd):
    own = np.array([2 << hvd.rank(), 0, 128 * (hvd.rank() == 0)], "uint8").view(bool)
    for op in (hvd.Sum, hvd.Max):
        assert hvd.allreduce(own, op=op).tolist() == [True, False, True]
    for op in (hvd.Product, hvd.Min):
        assert hvd.allreduce(own, op=op).tolist() == [True, False, hvd.size() == 1]
