"""A bad argument is refused by the call that gave it, and harms nothing."""

import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.ranks(1, 2)

ONES = np.ones(4, "float32")


@pytest.fixture
def refused(hvd):
    def check(error, text, function, *args, **options):
        with pytest.raises(error, match=text):
            function(*args, **options)
        assert hvd.allreduce(ONES, op=hvd.Sum).tolist() == [hvd.size()] * 4

    return check


def test_unsupported_dtypes(hvd, refused):
    dtypes = [object, "U3", "S4", "datetime64[s]", "timedelta64[s]", "V8", [("a", "f4")]]
    dtypes += [ml_dtypes.float8_e5m2, ml_dtypes.int4]
    dtypes += [np.longdouble, np.clongdouble] * (np.dtype(np.longdouble).itemsize > 8)
    for dtype in dtypes:
        for function in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
            refused(ValueError, "not supported.*float32", function, np.zeros(2, dtype))
        refused(ValueError, "not supported", hvd.broadcast_, np.zeros(2, dtype), 0)


def test_things_that_are_no_arrays(hvd, refused):
    for value in (None, "text", {"a": 1}, 2**70):
        refused(ValueError, "not supported", hvd.allreduce, value)
    for value in ([1.0], np.float32(1), 1.0):
        refused(ValueError, "in place", hvd.allreduce_, value)
    refused(ValueError, "mask", hvd.allreduce, np.ma.array([1.0, 2.0], mask=[True, False]))


def test_reductions_without_a_meaning(hvd, refused):
    flags, numbers = np.ones(2, bool), np.ones(2, "complex64")
    for function in (hvd.allreduce, hvd.allreduce_async_, hvd.reducescatter):
        refused(ValueError, "no average", function, flags)
        refused(ValueError, "scaled", function, flags, op=hvd.Sum, prescale_factor=2)
        refused(ValueError, "no order", function, numbers, op=hvd.Min)
        refused(ValueError, "no order", function, numbers, op=hvd.Max)
    refused(ValueError, "no average", hvd.grouped_allreduce, [ONES, flags])
    refused(ValueError, "Adasum", hvd.reducescatter, ONES, op=hvd.Adasum)


def test_bad_ops_and_factors(hvd, refused):
    for op in (-1, 6, 2**70, "Sum", 1.5, sum, True):
        refused(ValueError, "op must be Average, Sum", hvd.allreduce, ONES, op=op)
    refused(ValueError, "not both", hvd.allreduce, ONES, average=True, op=hvd.Average)
    for factor in ("prescale_factor", "postscale_factor"):
        for value in (np.nan, np.inf):
            refused(ValueError, "finite", hvd.allreduce, ONES, **{factor: value})
        for value in ("2", None, 1j):
            refused(TypeError, factor, hvd.allreduce, ONES, **{factor: value})


def test_bad_roots(hvd, refused):
    for root in (-1, hvd.size(), 2**40, 0.0, "0", None):
        refused(ValueError, "root_rank", hvd.broadcast, ONES, root)
        refused(ValueError, "root_rank", hvd.broadcast_object, ONES, root)
    assert hvd.broadcast(np.array(hvd.rank()), np.int8(0)) == 0


def test_bad_splits(hvd, refused):
    size = hvd.size()
    wrong_counts = [[], [1] * (size + 1), [-1] * size, [5] * size, [2**64] * size]
    wrong_types = [[1.0] * size, np.ones(size), np.ones((size, 1), int), 2, np.array(2), "11"]
    wrong_types += [dict.fromkeys(range(size), 2), set(range(size)), bytes(size)]
    for splits in wrong_counts + wrong_types:
        refused(ValueError, "splits", hvd.alltoall, ONES, splits)
    if size > 1:
        refused(ValueError, "3 rows evenly among 2", hvd.alltoall, np.ones(3))


def test_scalars_have_no_rows_to_split(hvd, refused):
    for function in (hvd.alltoall, hvd.reducescatter):
        refused(ValueError, "0-d", function, np.array(1.0))
    refused(ValueError, "0-d", hvd.grouped_reducescatter, [ONES, np.array(1.0)])


def test_bad_groups(hvd, refused):
    for function in (hvd.grouped_allreduce, hvd.grouped_allgather, hvd.grouped_reducescatter):
        for group in (np.ones((2, 2)), None, 3, {0: ONES, 1: ONES}, {1.0, 2.0}, b"12"):
            refused(ValueError, "list of tensors", function, group)
    memory = np.ones(8)
    for group in ([memory, memory], [memory[3:], memory[:4]], [memory, memory[2:3]]):
        refused(ValueError, "share memory", hvd.grouped_allreduce_, group)
        assert len(hvd.grouped_allreduce(group)) == 2


def test_bad_names_sets_and_handles(hvd, refused):
    for name in (3, b"bytes", ["a"]):
        refused(TypeError, "name must be a string", hvd.allreduce, ONES, name=name)
    refused(ValueError, "65536", hvd.allreduce, ONES, name="x" * 65537)
    for process_set in (None, 0, [0]):
        refused(ValueError, "must be a ProcessSet", hvd.allreduce, ONES, process_set=process_set)
    refused(ValueError, "not registered", hvd.barrier, hvd.ProcessSet([0]))
    for function in (hvd.poll, hvd.synchronize):
        refused(TypeError, "handle", function, ONES)


def test_a_name_given_in_the_place_of_average_is_refused(hvd, refused):
    refused((TypeError, ValueError), "average", hvd.allreduce, ONES, "loss")


def test_an_op_given_in_the_place_of_average_is_refused(hvd, refused):
    singles = [hvd.allreduce, hvd.allreduce_, hvd.allreduce_async, hvd.allreduce_async_]
    for function in singles:
        grouped = getattr(hvd, f"grouped_{function.__name__}")
        for op in (hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product, np.int64(1)):
            refused(ValueError, "average must be True or False.*op=", function, ONES, op)
            refused(ValueError, "average must be True or False.*op=", grouped, [ONES], op)
    for average, expected in [(True, 1), (np.True_, 1), (False, hvd.size())]:
        with pytest.deprecated_call():
            assert hvd.allreduce(ONES, average).tolist() == [expected] * 4


def test_a_group_may_be_the_values_of_a_dict_or_a_generator(hvd):
    for group in ({"a": ONES, "b": 2 * ONES}.values(), (n * ONES for n in (1, 2))):
        assert [result[0] for result in hvd.grouped_allreduce(group)] == [1, 2]


def test_an_array_that_overlaps_itself_is_read_but_not_written(hvd, refused):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(4.0), 2, writeable=True)
    for array in (windows, np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,))):
        refused(ValueError, "overlaps itself", hvd.allreduce_, array)
        refused(ValueError, "overlaps itself", hvd.broadcast_async_, array, 0)
        refused(ValueError, "overlaps itself", hvd.grouped_allreduce_, [np.ones(1), array])
        assert hvd.allreduce(array).tolist() == array.tolist()
