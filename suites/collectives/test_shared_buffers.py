"""Arrays from `hvdlib.empty`, which peers read and write where they lie."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import hvdlib
from collectives.oracle import DTYPES, assert_equal, everyones, ops_for, reduced

pytestmark = pytest.mark.ranks(3)

DIRECT_BYTES = 32 << 10


def shared(array):
    copy = hvdlib.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def ramp(count, rank):
    return np.arange(count, dtype="float32") + 2 * rank


def check_average(hvd, own, **options):
    """Fills `own` with this rank's ramp, and averages it in place."""
    ranks = options.get("process_set", hvd.global_process_set).ranks
    own[...] = ramp(own.size, hvd.rank())
    assert hvd.allreduce_(own, **options) is own
    assert_equal(own, ramp(own.size, sum(ranks) / len(ranks)), own.size)


def test_every_dtype_and_op(hvd):
    for dtype in DTYPES:
        blocks = everyones(dtype, (131,), hvd.size())
        copies = DIRECT_BYTES // blocks[0].nbytes + 1
        for label, op in ops_for(dtype).items():
            own = hvd.allreduce_(shared(np.tile(blocks[hvd.rank()], copies)), op=op)
            assert_equal(own, np.tile(reduced(blocks, op), copies), (dtype, label))


@pytest.mark.ranks(1, 2, 3, 4)
def test_slices_at_different_offsets_spare_their_neighbours(hvd):
    edge, first = DIRECT_BYTES // 4, 1 + 1000 * hvd.rank()
    for count in (0, 1, edge - 1, edge, edge + 1, 700_001):
        for stride in (1, 2):
            memory = shared(np.full(first + stride * count + 5, -1, "float32"))
            window = memory[first : first + stride * count : stride]
            check_average(hvd, window)
            window[...] = -1
            assert (memory == -1).all(), (count, stride)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("smallest_buffers", [False, True])
def test_ends_of_every_length(start, monkeypatch, smallest_buffers):
    if smallest_buffers:  # which the longest ends fill more than once
        monkeypatch.setattr("hvdlib._bootstrap.host.chunk_bytes", lambda _: 4096)
    hvd = start()
    memory, lengths = hvdlib.empty(2 * DIRECT_BYTES, "uint8"), (0, 1, 15, 64, 2049, 4081, 4095)
    for head, tail in itertools.product(lengths, repeat=2):
        # Only the last rank's ends are the longest.
        first = 4096 - head if hvd.rank() == hvd.size() - 1 else 4096
        values = np.arange(head + DIRECT_BYTES + tail) % 61
        memory[...] = 255
        window = memory[first : first + values.size]
        window[...] = values + hvd.rank()
        hvd.allreduce_(window, op=hvd.Sum)
        assert (window == values * hvd.size() + sum(range(hvd.size()))).all(), (head, tail)
        assert (memory == 255).sum() == memory.size - window.size


@pytest.mark.ranks(2, 3)
def test_repeated_calls_into_another_shared_array(hvd):
    count = 50_003
    own, memory = shared(ramp(count, hvd.rank())), hvdlib.empty(count + 2048, "float32")
    for first in [0, 0, 1, 1, 1024 * hvd.rank(), 1024 * hvd.rank(), 2048]:
        memory[...] = -1
        out = hvd.allreduce(own, out=memory[first : first + count])
        assert_equal(out, ramp(count, (hvd.size() - 1) / 2), first)
        assert_equal(own, ramp(count, hvd.rank()), first)
        assert (memory == -1).sum() == 2048


def test_shared_and_ordinary_arrays_mix(hvd):
    counts = (20_001, 3, 300_007, 9000)
    for turn in range(16):
        # One tensor of one rank is ordinary, and in the last four turns none is.
        owns = [
            (np.array if (hvd.rank(), index) == divmod(turn, 4) else shared)(ramp(n, hvd.rank()))
            for index, n in enumerate(counts)
        ]
        copies = hvd.grouped_allreduce(owns)
        if turn % 2:
            hvd.grouped_allreduce_(owns)
        else:
            for handle in [hvd.allreduce_async_(own) for own in owns]:
                hvd.synchronize(handle)
        for result, count in zip([*owns, *copies], counts * 2, strict=True):
            assert_equal(result, ramp(count, 1), turn)


def test_overlapping_sets_and_a_joined_rank(hvd):
    own = hvd.empty(50_001, "float32")
    for members in [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]:
        if members.included():
            check_average(hvd, own, process_set=members)
    check_average(hvd, own, name="cached")
    if hvd.rank() != 1:
        own[...] = 3
        assert (hvd.allreduce_(own, name="cached") == 2).all()
    hvd.join()


def test_the_heap_grows_and_is_reused_differently_on_each_rank(hvd):
    rng = np.random.default_rng(hvd.rank())
    kept = []
    for turn in range(8):
        kept.append((turn, shared(np.full(rng.integers(1, 10_000 << turn), turn, "uint8"))))
        check_average(hvd, hvd.empty(9000 << turn % 6, "float32"))
        if turn % 3 == hvd.rank():
            kept.pop(rng.integers(len(kept)))
    assert all((array == turn).all() for turn, array in kept)


def test_an_array_needs_no_init_and_outlives_shutdown(start):
    own = hvdlib.empty(30_001, "float32")
    for _ in range(2):
        hvd = start()
        check_average(hvd, own)
        hvd.shutdown()
        assert_equal(own, ramp(own.size, 1))


@pytest.mark.ranks(1)
def test_a_forked_child_neither_frees_nor_reuses_its_parents_blocks():
    script = """if True:
        import os, hvdlib
        first = hvdlib.empty(100_000, "uint8")
        first[:] = 1
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.read(reader, 1)
            del first
            for block in [hvdlib.empty(100_000, "uint8") for _ in range(3)]:
                block[:] = 9
            os._exit(0)
        second = hvdlib.empty(100_000, "uint8")
        second[:] = 2
        os.write(writer, b".")
        print(os.wait()[1], set(first.tolist()), set(second.tolist()))
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output == "0 {1} {2}\n"


@pytest.mark.ranks(1)
def test_shapes_and_bad_arguments():
    for shape in (5, (), (0, 3), [2, 3], np.int8(4)):
        array = hvdlib.empty(shape, "int16")
        assert (array.shape, array.dtype) == (np.empty(shape).shape, "int16")
        assert array.flags.carray
    with pytest.raises(ValueError, match="negative"):
        hvdlib.empty((-2, -3), "float32")
    with pytest.raises(ValueError, match="Python objects"):
        hvdlib.empty(3, object)
    with pytest.raises(TypeError, match="integer"):
        hvdlib.empty(2.5, "float32")
    for shape in (2**60, (2**40, 2**40)):
        with pytest.raises(MemoryError, match="shared memory"):
            hvdlib.empty(shape, "uint8")
