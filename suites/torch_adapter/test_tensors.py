"""The collectives on torch tensors, against NumPy."""

import gc
import inspect

import numpy as np
import pytest
import torch

import hvdlib
import hvdlib.torch
from hvdlib.torch._tensors import DTYPES

pytestmark = pytest.mark.ranks(3)


def given(rank, dtype=torch.float32, shape=(6, 2)):
    """Whole numbers so small that every dtype holds their sums."""
    values = np.random.default_rng(rank).integers(0, 2 if dtype == torch.bool else 9, shape)
    return torch.tensor(values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def as_numpy(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy()


def check(result, expected, dtype):
    assert result.dtype == dtype
    assert result.shape == np.shape(expected)
    np.testing.assert_array_equal(as_numpy(result), expected)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_every_collective_on_every_dtype(hvd, world):
    for dtype in sorted(DTYPES, key=str):
        own = given(world.rank, dtype)
        everyone = np.stack([as_numpy(given(rank, dtype)) for rank in range(world.size)])
        op, total = (
            (hvd.Max, everyone.max(0)) if dtype == torch.bool else (hvd.Sum, everyone.sum(0))
        )
        check(hvd.allreduce(own, op=op), total, dtype)
        check(hvd.reducescatter(own, op=op), np.split(total, world.size)[world.rank], dtype)
        check(hvd.broadcast(own, world.size - 1), everyone[-1], dtype)
        uneven = np.concatenate([rows[:rank] for rank, rows in enumerate(everyone)])
        check(hvd.allgather(own[: world.rank]), uneven, dtype)
        check(
            hvd.alltoall(own), np.concatenate(np.split(everyone, world.size, 1)[world.rank]), dtype
        )
        check(own, everyone[world.rank], dtype)


@pytest.mark.ranks(2)
def test_rooted_collectives_and_messages(hvd, world):
    weight = torch.full([2], world.rank + 1.0, requires_grad=True)
    results = [hvd.reduce(weight, 0), hvd.gather(weight, 0), hvd.scatter(weight, 0)]
    values = [None if result is None else result.tolist() for result in results]
    assert values == [[[1.5, 1.5], [1, 1, 2, 2], [1]], [None, None, [1]]][world.rank]
    with pytest.raises(NotImplementedError, match="scatter has no gradient"):
        results[2].sum().backward()
    for received in (torch.zeros(2), torch.zeros(4)[::2]):
        saved = (weight * received).sum()
        handle = hvd.recv_async(received)
        hvd.send(weight, 1 - world.rank)
        assert (hvd.synchronize(handle), received.tolist()) == (
            1 - world.rank,
            [2 - world.rank] * 2,
        )
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()


ODD = {
    "0-d": lambda tensor: tensor[1, 1],
    "empty": lambda tensor: tensor[:0],
    "offset": lambda tensor: tensor[1:],
    "strided": lambda tensor: tensor[::2, 1],
    "transposed": lambda tensor: tensor.t(),
    "channels last": lambda t: t.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda tensor: tensor.conj(),
    "negative": lambda tensor: tensor.conj().imag,
    "negative and contiguous": lambda tensor: tensor.conj().imag[0, :1],
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("kind", ODD)
def test_odd_inputs_in_every_form(hvd, world, kind):
    def odd(rank=world.rank):
        return ODD[kind](given(rank, torch.complex64))

    total, dtype = sum(as_numpy(odd(rank)) for rank in range(world.size)), odd().dtype
    check(hvd.allreduce(odd(), op=hvd.Sum), total, dtype)
    check(hvd.synchronize(hvd.allreduce_async(odd(), op=hvd.Sum)), total, dtype)
    first, second, third = odd(), odd(), odd()
    assert hvd.allreduce_(first, op=hvd.Sum) is first
    assert hvd.synchronize(hvd.grouped_allreduce_async_([second], op=hvd.Sum))[0] is second
    check(first, total, dtype)
    check(second, total, dtype)
    check(hvd.broadcast_(third, 1), as_numpy(odd(1)), dtype)


def test_writing_a_view_leaves_the_rest_of_its_base(hvd, world):
    base = given(world.rank)
    hvd.broadcast_(base[:, 0], 0)
    assert torch.equal(base, torch.stack([given(0)[:, 0], given(world.rank)[:, 1]], 1))


@pytest.mark.parametrize("view", [lambda tensor: tensor, torch.t], ids=["direct", "copied"])
@pytest.mark.parametrize("blocking", [True, False])
def test_autograd_notices_a_write_in_place(hvd, world, view, blocking):
    factor = given(world.rank)
    loss = (torch.ones(6, 2, requires_grad=True) * factor).sum()
    if blocking:
        hvd.allreduce_(view(factor))
    else:
        hvd.synchronize(hvd.allreduce_async_(view(factor)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_another_default_device(hvd, world):
    with torch.inference_mode():
        tensor = given(world.rank)
        hvd.broadcast_(tensor, 2)
    hvd.allreduce_(tensor.t(), op=hvd.Sum)
    with torch.device("meta"):
        result = hvd.allreduce(tensor)
    assert torch.equal(result, given(2) * 3)


def test_storage_outlives_a_tensor_that_is_dropped_or_rebound_in_flight(hvd, world):
    # Large enough that freeing it would unmap it.
    dropped, rebound = (torch.full([10_000_000], world.rank + 1.0) for _ in range(2))
    if world.rank != 0:
        world.barrier()
    handles = [hvd.allreduce_async(dropped, op=hvd.Sum), hvd.allreduce_async(rebound, op=hvd.Sum)]
    hvd.allreduce_async_(torch.ones(100_000))
    del dropped
    rebound.data = torch.zeros(1)
    gc.collect()
    if world.rank == 0:
        world.barrier()
    assert all(hvd.synchronize(handle).eq(6).all() for handle in handles)
    hvd.barrier()
    world.barrier()
    hvd.shutdown()


def test_alltoall_returns_the_received_splits_as_int32(hvd, world):
    splits = torch.tensor([world.rank, 0, 1], dtype=torch.int32)
    rows, received = hvd.alltoall(torch.full([4], world.rank), splits)
    assert rows.tolist() == [[1, 2, 2], [], [0, 1, 2]][world.rank]
    check(received, [[0, 1, 2], [0, 0, 0], [1, 1, 1]][world.rank], torch.int32)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ones(2), "expected a torch tensor"),
        (lambda: torch.ones(2, device="meta"), "only CPU and CUDA tensors"),
        (lambda: torch.ones(2).to_sparse(), "sparse_allreduce_async"),
        (lambda: torch.ones(2).to(torch.float8_e5m2), "float8_e5m2 is not supported"),
        (lambda: torch.ones(1).expand(2), "expanded"),
        (lambda: torch.ones(4).unfold(0, 2, 1), "overlaps itself"),
        (torch.nn.UninitializedParameter, "no memory"),
    ],
)
def test_what_is_refused(hvd, make, message):
    with pytest.raises(ValueError, match=message):
        hvd.allreduce_(make())


@pytest.mark.ranks(1)
def test_one_tensor_is_not_a_group(hvd):
    with pytest.raises(ValueError, match="list of tensors"):
        hvd.grouped_allreduce(torch.ones(2, 2, requires_grad=True))
    with pytest.raises(ValueError, match="list of tensors"):
        hvd.grouped_allreduce({torch.ones(2, requires_grad=True): "a parameter's state"})


@pytest.mark.ranks(1)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_op_in_the_place_of_average_is_refused(hvd, requires_grad):
    for function in (hvd.allreduce, hvd.allreduce_, hvd.allreduce_async):
        with pytest.raises(ValueError, match=r"op=hvd.Sum"):
            function(torch.ones(2, requires_grad=requires_grad), hvd.Sum)


def test_memory_in_flight_is_refused_through_any_view(hvd):
    matrix = torch.ones(4, 4)
    handles = [hvd.allreduce_async_(part, op=hvd.Sum) for part in (matrix[0], matrix[1:, 0])]
    for view in (matrix, matrix.t(), matrix[0, 2:], matrix[2], matrix[:, 3]):
        for function in (hvd.allreduce, hvd.allreduce_, hvd.allgather_async):
            with pytest.raises(ValueError, match="share memory"):
                function(view, name="late")
        with pytest.raises(ValueError, match="share memory"):
            hvd.allreduce(view, name="late", compression=hvd.Compression.fp16)
    with pytest.raises(ValueError, match="share memory"):
        hvdlib.allreduce(matrix.numpy(), name="late")
    handles.append(hvd.allreduce_async_(matrix[1:, 1:], op=hvd.Sum))
    hvd.barrier()
    assert (hvd.allreduce(matrix) == 3).all()
    assert [hvd.synchronize(handle).numel() for handle in handles] == [4, 3, 9]


def test_an_uncollected_operation_leaves_its_tensor_alone_after_a_barrier(hvd, world):
    weight = torch.nn.Parameter(torch.full((3,), float(world.rank)))
    rebound = torch.nn.Parameter(torch.ones(3))
    for parameter in (weight, rebound):
        hvd.broadcast_async_(parameter, 2)
    hvd.barrier()
    rebound.data = torch.zeros(3)
    loss = (weight * weight).sum()
    hvd.shutdown()
    loss.backward()
    assert (weight.grad.tolist(), rebound.tolist()) == ([4] * 3, [0] * 3)


def test_a_skipped_call_is_refused_through_autograd_and_modules(hvd, world):
    class Mean(torch.nn.Module):
        def forward(self, tensor):
            return hvd.allreduce(tensor)

    def step(model, tensor):
        if world.rank == 0:
            model(tensor)
        model(tensor)

    with pytest.raises(hvd.MismatchError, match="ranks 1, 2 skipped"):
        step(Mean(), torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_refused_call_is_not_matched_with_the_next(hvd, world, sparse):
    def call(tensor):
        if sparse:
            return hvd.sparse_allreduce_async(tensor, None, hvd.Sum)()
        return hvd.allreduce(tensor)

    good = torch.ones(2).to_sparse() if sparse else torch.ones(2)
    if world.rank == 0:
        with pytest.raises(ValueError, match="tensor"):
            call("no tensor")
    # Rank 0 has gone on to a call on another line.
    reduce = hvd.grouped_allgather if sparse else hvd.grouped_allreduce
    lookalike = [torch.ones(2, 1).long(), torch.ones(2), torch.ones(0, 1, 2).byte()]
    with pytest.raises(hvd.MismatchError):
        reduce(lookalike if sparse else [good]) if world.rank == 0 else call(good)


def test_a_mismatch_cites_the_programs_line_through_torch(hvd, world):
    layer = hvd.SyncBatchNorm(2 + world.rank)
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(hvd.MismatchError, match=f"test_tensors.py:{line}"):
        layer(torch.ones(2, 2 + world.rank))


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_compression_rounds_floats_and_leaves_integers(hvd, world, name):
    compression = getattr(hvd.Compression, name)
    narrow = {"fp16": torch.float16, "bf16": torch.bfloat16}[name]
    floats, integers = torch.tensor([1 / 3], dtype=torch.float64), torch.tensor([2**40 + 1])
    results = hvd.grouped_allreduce([floats, integers], compression=compression)
    torch.testing.assert_close(results, [floats.to(narrow).double(), integers], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_sparse_allreduce_keeps_duplicates(hvd, world, dtype):
    def entries(rank):
        return (given(rank, dtype) * 3 * (torch.arange(6) < 2 * rank)[:, None]).to_sparse(1)

    summed = hvd.sparse_allreduce_async(entries(world.rank), "sum", hvd.Sum)
    averaged = hvd.sparse_allreduce_async(entries(world.rank), "average", hvd.Average)
    total = sum(entries(rank).to_dense() for rank in range(3))
    assert torch.equal(averaged().to_dense() * 3, total)
    assert torch.equal(summed().to_dense(), total)
    assert summed()._nnz() == sum(entries(rank)._nnz() for rank in range(3))


def test_sparse_tensors_of_different_shapes_are_a_mismatch(hvd, world):
    with pytest.raises(hvd.MismatchError):
        hvd.sparse_allreduce_async(torch.ones(2 + world.rank).to_sparse(), "x", hvd.Sum)()


@pytest.mark.parametrize("shape", [(), 5, (0, 3), (300, 1000)])
def test_tensors_in_shared_memory_outlive_shutdown(hvd, world, shape):
    tensor = hvd.empty(shape, torch.bfloat16).fill_(world.rank)
    hvd.allreduce_(tensor, op=hvd.Sum)
    hvd.shutdown()
    assert torch.equal(tensor, torch.empty(shape, dtype=torch.bfloat16).fill_(3))


@pytest.mark.ranks(1)
def test_every_name_of_the_numpy_api_is_there_with_the_same_parameters():
    assert set(hvdlib.__all__) <= set(hvdlib.torch.__all__)
    for name in hvdlib.__all__:
        if inspect.isroutine(function := getattr(hvdlib, name)):
            ours = inspect.signature(getattr(hvdlib.torch, name))
            assert list(ours.parameters) == list(inspect.signature(function).parameters)
