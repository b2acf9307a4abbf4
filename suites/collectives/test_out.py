"""Results that are written to the program's own array."""

import itertools
import re

import numpy as np
import pytest

from collectives.oracle import DTYPES, EVERY_PATH, assert_equal, everyones, reduced, share
from hvdlib import Max

pytestmark = pytest.mark.ranks(3)

KINDS = ["allreduce", "allgather", "alltoall", "reducescatter"]
FORMS = [*KINDS, *(f"{kind}_async" for kind in KINDS)]
ON_SHM = pytest.mark.parametrize("backend", ["shm"])
SHARED = "share memory, and that operation is in flight"


def start_form(hvd, form, tensor, **options):
    return getattr(hvd, form)(tensor, **options | ({"op": Max} if "reduce" in form else {}))


def run(hvd, form, tensor, **options):
    result = start_form(hvd, form, tensor, **options)
    if "async" not in form:
        return result
    return hvd.synchronize(result)[0] if "alltoall" in form else hvd.synchronize(result)


def expected_of(form, inputs, rank):
    if "allgather" in form:
        return np.concatenate(inputs)
    if "alltoall" in form:
        return np.concatenate([share(array, rank, len(inputs)) for array in inputs])
    total = reduced(inputs, Max)
    return share(total, rank, len(inputs)) if "scatter" in form else total


def case(hvd, form, shape=(12, 2), dtype="float32"):
    inputs = everyones(dtype, shape, hvd.size())
    return inputs[hvd.rank()].copy(), expected_of(form, inputs, hvd.rank())


@pytest.mark.ranks(1, 2, 3)
def test_the_result_is_out_and_the_input_is_left_alone(hvd):
    dtypes = [dtype for dtype in DTYPES if "complex" not in dtype]
    for form, dtype, shape in itertools.product(FORMS, dtypes, [(6,), (6, 3), (0, 3), (6, 0)]):
        own, expected = case(hvd, form, shape, dtype)
        before, out = own.copy(), np.ones_like(expected)
        own.flags.writeable = False
        assert run(hvd, form, own, out=out) is out
        assert_equal(out, expected, (form, dtype, shape))
        assert_equal(own, before)


@EVERY_PATH
def test_long_arrays_in_any_memory_stay_within_out(start, pull_threshold):
    hvd = start(pull_threshold=pull_threshold)
    for form, rows in itertools.product(KINDS, [3003, 300_003]):
        values, expected = case(hvd, form, (rows,))
        for make_input, make_out in itertools.product([np.empty, hvd.empty], repeat=2):
            own, padded = make_input(rows, "f4"), make_out(len(expected) + 2, "f4")
            own[:], padded[:] = values, 99
            run(hvd, form, own, out=padded[1:-1])
            assert_equal(padded, np.pad(expected, 1, constant_values=99), (form, rows))
            assert_equal(own, values)


def test_ranks_may_differ_in_whether_they_pass_out(hvd):
    for form, rows, chosen in itertools.product(FORMS, [6, 60_000], range(3)):
        values, expected = case(hvd, form, (rows,))
        own, out = hvd.empty(rows, "f4"), hvd.empty(expected.shape, "f4")
        own[:] = values
        if form == "allreduce":  # all shared, and one rank in place
            out = own if hvd.rank() == chosen else out
        elif hvd.rank() == chosen:
            out = None
        assert_equal(run(hvd, form, own, out=out), expected, (form, rows))


def test_uneven_rows_and_tensors_without_dimensions(hvd):
    rank = hvd.rank()
    assert hvd.allgather(np.full(rank, rank), out=np.empty(3, int)).tolist() == [1, 2, 2]
    assert hvd.allgather(np.array(rank), out=np.empty(3, int)).tolist() == [0, 1, 2]
    assert hvd.allreduce(float(rank), out=np.empty(())) == 1
    scattered = hvd.reducescatter(np.array([3, 6]), out=np.empty([1, 1, 0][rank], int))
    assert scattered.tolist() == [[3], [6], []][rank]
    out = np.empty([3, 0, 3][rank], int)
    rows, received = hvd.alltoall(np.full(4, rank), [rank, 0, 1], out=out)
    assert rows is out
    assert out.tolist() == [[1, 2, 2], [], [0, 1, 2]][rank]
    assert received.tolist() == [[0, 1, 2], [0, 0, 0], [1, 1, 1]][rank]


class Subclass(np.ndarray):
    pass


@ON_SHM
def test_out_may_have_any_layout(hvd):
    layouts = {
        "strided": lambda like: np.zeros((len(like), 4), "f4")[:, ::2],
        "reversed": lambda like: np.zeros_like(like)[::-1],
        "by columns": lambda like: np.zeros_like(like, order="F"),
        "byte-swapped": lambda like: np.zeros_like(like, ">f4"),
        "unaligned": lambda like: np.ndarray(like.shape, "f4", bytearray(like.nbytes + 1), 1),
        "subclass": lambda like: np.zeros_like(like).view(Subclass),
    }
    for form, (label, make) in itertools.product(FORMS, layouts.items()):
        own, expected = case(hvd, form)
        out = make(expected)
        assert run(hvd, form, own, out=out) is out
        assert out.tolist() == expected.tolist(), (form, label)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("rows", [6, 90_000])
def test_out_may_overlap_the_input_in_any_way(hvd, rows):
    for form in FORMS:
        values, expected = case(hvd, form, (rows,))
        own_part = hvd.rank() * min(rows, len(expected))
        # Where the input and `out` begin, and the step of `out`.
        places = [(0, 0, 1), (1, 0, 1), (0, 1, 1), (own_part, 0, 1), (0, own_part, 1), (0, 0, 2)]
        for reads, writes, step in places:
            memory = np.zeros(7 * rows, "f4")
            own, out = memory[reads:][:rows], memory[writes::step][: len(expected)]
            own[:] = values
            assert_equal(run(hvd, form, own, out=out), expected, (form, reads, writes, step))


@ON_SHM
@pytest.mark.ranks(2)
def test_an_out_that_cannot_hold_the_result_is_refused(hvd):
    for form in FORMS:
        own, fits = case(hvd, form)
        rows = "\\*" if form.startswith(("allgather", "alltoall")) else len(fits)
        result = rf"but the result is float32\[{rows}, 2\]"
        refused = [
            (fits.astype("f8"), rf"out is float64\[{len(fits)}, 2\], {result}"),
            (fits.view("i4"), f"out is int32.*{result}"),
            (fits.reshape(-1), result),
            (fits.reshape(2, -1), result),
            (np.zeros((), "f4"), result),
            (fits.astype(object), "dtype object is not supported"),
            (np.broadcast_to(fits, fits.shape), "out is read-only"),
            (np.ndarray(fits.shape, "f4", fits, strides=(0, 4)), "overlaps itself"),
            (np.ma.array(fits), "masked array"),
            (fits.tolist(), "out must be a NumPy or CuPy array"),
            ((fits,), "out must be a NumPy or CuPy array"),
        ]
        if "reduce" in form:
            refused.append((fits[1:], result))
        for out, message in refused:
            with pytest.raises(ValueError, match=message):
                start_form(hvd, form, own, name="refused", out=out)
        assert_equal(run(hvd, form, own, out=np.empty_like(fits)), fits)
    with pytest.raises(TypeError, match="positional"):
        hvd.allgather(own, None, hvd.global_process_set, own)
    with pytest.raises(TypeError, match="out"):
        hvd.allreduce_(own, out=own)


@pytest.mark.parametrize("rest", [(2,), (0,), (30_000,)], ids=str)
def test_wrong_rows_fail_only_on_that_rank_and_leave_out_alone(hvd, rest):
    gathers = [form for form in FORMS if "reduce" not in form]
    for form, spare, step in itertools.product(gathers, [-1, 1], [1, 2]):
        own, expected = case(hvd, form, (3, *rest))
        wrong = hvd.rank() == 1
        out = np.full(((len(expected) + spare * wrong) * step, *rest), 99, "f4")[::step]
        try:
            run(hvd, form, own, out=out)
            message = ""
        except ValueError as error:
            message = str(error)
        shapes = f"out is float32{list(out.shape)}, but the result is float32{list(expected.shape)}"
        assert bool(re.search(rf"test_out.py:\d+: {re.escape(shapes)}", message)) == wrong, message
        assert_equal(out, np.full_like(out, 99) if wrong else expected, form)


@ON_SHM
def test_wrong_rows_are_reported_for_the_handle_and_not_by_a_later_call(hvd):
    kept = hvd.allgather_async(np.ones(2), out=np.zeros(5))
    hvd.allgather_async(np.ones(2), out=np.zeros(7))
    hvd.barrier()
    with pytest.raises(ValueError, match=r"out is float64\[5\].*sent \[2, 2, 2\] rows"):
        hvd.synchronize(kept)
    with pytest.warns(UserWarning, match=r"never synchronized.*out is float64\[7\]"):
        hvd.shutdown()


@ON_SHM
def test_a_call_with_a_refused_out_is_not_matched_with_the_next(hvd):
    def reduce(length):
        hvd.allreduce(np.ones(2), out=np.empty(length))

    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="out is"):
            reduce(3)
    with pytest.raises(hvd.MismatchError):
        reduce(2)


@ON_SHM
@pytest.mark.parametrize("step", [1, 2])
def test_out_is_held_while_in_flight(hvd, step):
    for form in FORMS[4:]:
        own, expected = case(hvd, form, (6,))
        memory = np.zeros(len(expected) * step, "f4")
        start_form(hvd, form, own, name="first", out=memory[::step])
        last = memory[-step:][:1]
        with pytest.raises(ValueError, match=f"'first'.* writes {SHARED}"):
            hvd.allgather(last, name="second")
        for compression in (hvd.Compression.none, hvd.Compression.fp16):
            for out, verb in [(last, "writes"), (own[:1], "reads")]:
                with pytest.raises(ValueError, match=f"'first'.* {verb} {SHARED}"):
                    hvd.allreduce(np.ones(1, "f4"), None, "second", compression, out=out)
        hvd.barrier()
        assert_equal(memory[::step], expected, form)
        hvd.allreduce_(memory)


@ON_SHM
def test_an_input_that_is_copied_for_overlapping_out_is_still_checked(hvd):
    memory = np.ones(4)
    handle = hvd.allreduce_async_(memory[3:])
    with pytest.raises(ValueError, match=f"writes {SHARED}"):
        hvd.allreduce(memory[1:], name="shifted", out=memory[:3])
    hvd.synchronize(handle)


@ON_SHM
def test_compression(hvd):
    own, half = np.full(3, 1 / 3), hvd.Compression.fp16
    for function, out in [(hvd.reducescatter, np.zeros(1)), (hvd.allreduce, own)]:
        untouched = np.zeros_like(out, "f2")
        with pytest.raises(ValueError, match=r"out is float16.*result is float64"):
            function(own, compression=half, out=untouched)
        assert not untouched.any()
        assert function(own, compression=half, out=out) is out
        assert (out == float(np.float16(1 / 3))).all()


def test_ranks_that_have_joined_add_no_rows(hvd):
    if hvd.rank() != 1:
        own = np.full(2, hvd.rank() + 1)
        assert hvd.allgather(own, out=np.empty(4, int)).tolist() == [1, 1, 3, 3]
        assert hvd.allreduce(own, op=hvd.Sum, out=np.empty(2, int)).tolist() == [4, 4]
        with pytest.raises(ValueError, match=r"sent \[2, 0, 2\] rows"):
            hvd.allgather(own, out=np.empty(6, int))
    hvd.join()
