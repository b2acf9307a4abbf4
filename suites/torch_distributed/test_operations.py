"""Each call of torch.distributed, against values that are worked out here."""

import functools
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.multiprocessing.reductions import StorageWeakRef

from torch_distributed.backends import process_group

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore::FutureWarning")]
# In a round's payload, in one step, and in several.
LENGTHS = (0, 5, 300_001)


@pytest.fixture(params=["shm", "tcp", "two-level"])
def group(request, world, monkeypatch):
    if request.param == "two-level":
        monkeypatch.setenv("HVDLIB_HOST_ID", str(world.rank == 1))
    else:
        monkeypatch.setenv("HVDLIB_BACKEND", request.param)
    with process_group("hvdlib"):
        yield dist.group.WORLD


on_one_host = pytest.mark.parametrize("group", ["shm"], indirect=True)


def data(rank, length=5, dtype=torch.int64):
    return ((torch.arange(length) * (rank + 2) + rank) % 7 + 1).to(dtype)


def strided(tensor):
    return torch.stack([tensor, -tensor], -1)[..., 0]


def check(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def test_every_op_of_every_reduction(world, group):
    rank = world.rank
    for op, combine in COMBINE.items():
        for length in LENGTHS:
            total = functools.reduce(combine, (data(r, 3 * length) for r in range(3)))
            dist.all_reduce(everywhere := data(rank, 3 * length), op)
            check(everywhere, total)
            dist.reduce(on_root := data(rank, 3 * length), 1, op)
            check(on_root, total if rank == 1 else data(rank, 3 * length))
            dist.reduce_scatter_tensor(share := data(0, length), data(rank, 3 * length), op)
            check(share, total.view(3, length)[rank])


@on_one_host
def test_averages_booleans_and_a_factor_for_each_rank(world, group):
    dist.all_reduce(mean := torch.full([2], 3.0 * world.rank), ReduceOp.AVG)
    check(mean, torch.full([2], 3.0))
    for op, wanted in [(ReduceOp.SUM, [0, 1, 1]), (ReduceOp.BAND, [0, 0, 1])]:
        dist.all_reduce(flags := torch.tensor([False, world.rank == 1, True]), op)
        check(flags, torch.tensor(wanted).bool())
    scaled = dist._make_nccl_premul_sum(world.rank + 0.5)
    dist.all_reduce(everywhere := torch.ones(2), scaled)
    dist.reduce(on_root := torch.ones(2), 2, scaled)
    dist.reduce_scatter_tensor(share := torch.zeros(2), given := torch.ones(6), scaled)
    check([everywhere, share, given], [torch.full([2], 4.5)] * 2 + [torch.ones(6)])
    check(on_root, torch.full([2], 4.5 if world.rank == 2 else 1.0))


@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_lists(world, group, layout):
    rank = world.rank

    def run(call, *arguments):
        call(*arguments, async_op=True).wait()

    def blank(lengths):
        # Made last to first, so that their addresses are out of order.
        return [layout(torch.zeros(n, dtype=torch.int64)) for n in lengths[::-1]][::-1]

    for n in LENGTHS:
        everyone = [data(r, n) for r in range(3)]
        run(dist.all_gather, parts := blank([n] * 3), layout(data(rank, n)))
        check(parts, everyone)
        run(dist.all_gather, parts := blank([0, n, 2 * n]), layout(data(rank, rank * n)))
        check(parts, [data(r, r * n) for r in range(3)])
        run(dist.gather, layout(data(rank, n)), parts := blank([n] * 3 * (rank == 2)), 2)
        check(parts, everyone if rank == 2 else [])
        [own] = blank([n])
        run(dist.scatter, own, list(map(layout, everyone)) if rank == 1 else None, 1)
        check(own, data(rank, n))
        sent = [layout(data(3 * rank + r, n * ((rank + r) % 3))) for r in range(3)]
        run(dist.all_to_all, parts := blank([n * ((rank + r) % 3) for r in range(3)]), sent)
        check(parts, [data(3 * r + rank, n * ((rank + r) % 3)) for r in range(3)])
        for lengths in ([n] * 3, [n, 0, n + 1]):
            [own] = blank([lengths[rank]])
            run(dist.reduce_scatter, own, [layout(data(rank + r, lengths[r])) for r in range(3)])
            check(own, sum(data(r + rank, lengths[rank]) for r in range(3)))


def test_an_input_that_lies_in_the_output(world, group):
    rank = world.rank
    for n in LENGTHS[1:]:
        whole = torch.cat([data(r, n) for r in range(3)])
        for row in (rank, 0):
            rows = torch.zeros(3, n, dtype=torch.int64)
            dist.all_gather_into_tensor(rows, rows[row].copy_(data(rank, n)))
            check(rows.view(-1), whole)
            parts = [data(rank, n) for _ in range(3)]
            dist.all_gather(parts, parts[row])
            check(torch.cat(parts), whole)
        dist.reduce_scatter_tensor((rows := whole.view(3, n).clone())[rank], rows)
        check(rows[rank], 3 * data(rank, n))
        dist.all_to_all_single(rows := whole + rank, rows)
        check(rows, torch.cat([data(rank, n) + r for r in range(3)]))
        # As on Gloo, a tensor that is listed several times ends with the last rank's values.
        dist.all_gather([last := data(0, n)] * 3, data(rank, n))
        check(last, data(2, n))


@on_one_host
def test_dimensions_of_one_do_not_count(world, group):
    dist.broadcast(number := torch.tensor(7.0) if world.rank == 0 else torch.zeros(1, 1), 0)
    assert number.item() == 7


@on_one_host
def test_dtypes_that_are_only_moved_and_tensors_that_are_wrapped(world, group):
    small = data(world.rank, dtype=torch.float8_e4m3fn)
    dist.all_gather_into_tensor(out := small.new_empty(15), small)
    check(out.long(), torch.cat([data(r) for r in range(3)]))
    pending = functional.all_reduce(torch.ones(2), "sum", group)
    dist.all_reduce(pending)
    check(pending + 0, torch.full([2], 9.0))
    dist.all_reduce(torch.ones(2, device="meta"))
    with torch.inference_mode():
        frozen = strided(torch.ones(2))
    dist.all_reduce(frozen)
    check(frozen, torch.full([2], 3.0))


@on_one_host
@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_autograd_sees_no_change_as_on_gloo(group, layout):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * (saved := layout(torch.ones(2)))).sum()
    dist.all_reduce(saved)
    loss.backward()
    check(weight.grad, torch.full([2], 3.0))


@on_one_host
def test_calls_on_one_tensor_run_in_order_without_waits(world, group):
    tensor, parts = strided(torch.ones(100_000)), [torch.zeros(100_000) for _ in range(3)]
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, async_op=True)
    dist.all_gather(parts, tensor, async_op=True)
    dist.all_to_all(results := [torch.zeros(100_000) for _ in parts], parts, async_op=True)
    dist.all_reduce(other := strided(torch.ones(3)), async_op=True)
    dist.barrier()
    check(results, [torch.full([100_000], 9.0)] * 3)
    check(other, torch.full([3], 3.0))


def test_a_call_ends_while_the_program_does_something_else(world, group):
    tensor, done = torch.ones(1_000_000), threading.Event()
    if world.rank != 0:
        world.barrier()
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future().then(lambda f: (done.set(), f.value()[0] + 1)[1])
    if world.rank == 0:
        assert not work.is_completed()
        assert not future.done()
        world.barrier()
    assert done.wait(60)
    check(future.wait(), torch.full([1_000_000], 4.0))
    assert work.is_completed()
    assert work.is_success()
    assert work.result()[0] is tensor
    assert work.wait()


@on_one_host
def test_a_callback_may_wait_for_another_call(world, group):
    def again(future):
        inner = dist.all_reduce(future.value()[0], async_op=True).get_future()
        return inner.then(lambda f: f.value()[0]).wait()

    if world.rank != 0:
        world.barrier()
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    if world.rank == 0:
        world.barrier()
    assert future.wait().item() == 9


def test_sparse_allreduce(world, group):
    def given(rank):
        rows = [[rank, 4, 4][: rank + 1]] if rank != 1 else torch.zeros(1, 0)
        return torch.sparse_coo_tensor(
            rows, torch.ones(len(rows[0]), 2), (5, 2), check_invariants=True
        )

    future = dist.all_reduce(tensor := given(world.rank), async_op=True).get_future()
    check(future.wait()[0].to_dense(), sum(given(r).to_dense() for r in range(3)))
    assert future.value()[0] is tensor


def test_messages(world, group):
    rank, right, left = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
    for n in LENGTHS:
        got = [strided(data(0, n)), data(0, n)]
        batch = [dist.P2POp(dist.isend, data(rank + tag, n), right, tag=tag) for tag in (0, 1)]
        batch += [dist.P2POp(dist.irecv, got[tag], left, tag=tag) for tag in (1, 0)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        check(got, [data(left + tag, n) for tag in (0, 1)])
    pair = dist.new_group([1, 2])
    if rank == 2:
        dist.send(torch.tensor([5]), 1, pair)
        dist.send_object_list([{"a": 1}], 1, pair)
    elif rank == 1:
        assert dist.recv(number := torch.tensor([0]), group=pair) == 2
        assert dist.recv_object_list(objects := [None], 2, pair) == 2
        assert (number.item(), objects) == (5, [{"a": 1}])


@on_one_host
def test_the_overloads_of_a_groups_methods(world, group):
    rank, everyone = world.rank, [data(r) for r in range(3)]
    group.allreduce(tensor := data(rank), ReduceOp.MAX, timedelta(seconds=60)).wait()
    check(tensor, torch.stack(everyone).amax(0))
    group.allreduce(both := [data(rank), data(rank)], op=ReduceOp.SUM).wait()
    check(both, [2 * sum(everyone)] * 2)
    group.broadcast(tensor := data(rank), root=2).wait()
    check(tensor, data(2))
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 1, 1
    group.broadcast(both := [data(rank), data(rank + 1)], options).wait()
    check(both, [data(2)] * 2)
    group.reduce(tensor := data(rank), 1, ReduceOp.SUM).wait()
    check(tensor, sum(everyone) if rank == 1 else data(rank))
    work = group.allgather([data(0) for _ in range(3)], data(rank))
    check(work.get_future().wait(), everyone)
    lists = [[data(0) for _ in range(6)] for _ in range(2)]
    group.allgather(lists, [data(2 * rank), data(2 * rank + 1)]).wait()
    check(lists, [[data(r) for r in range(6)]] * 2)
    group.gather(parts := [data(0) for _ in range(3 * (rank == 1))], data(rank), 1).wait()
    check(parts, everyone * (rank == 1))
    group.scatter(tensor := data(0), everyone * (rank == 1), 1).wait()
    check(tensor, data(rank))
    group.barrier(timedelta(seconds=60)).wait()
    group.monitored_barrier(timedelta(seconds=60))


@pytest.mark.parametrize("backend", ["hvdlib", "gloo"])
def test_the_functional_calls_that_the_compiler_generates(world, backend):
    calls, rank = torch.ops._c10d_functional, world.rank
    with process_group("hvdlib"):
        name = dist.new_group(backend=backend).group_name
        calls.all_gather_into_tensor_out(data(rank), 3, name, out=(out := data(0, 15)))
        check(calls.wait_tensor(out), torch.cat([data(r) for r in range(3)]))
        if hasattr(calls, "reduce_scatter_tensor_out"):
            calls.reduce_scatter_tensor_out(out + rank, "max", 3, name, out=(share := data(0)))
            check(calls.wait_tensor(share), data(rank) + 2)
        if hasattr(calls, "batch_p2p_ops"):
            peers, tensors = [(rank + 1) % 3, (rank - 1) % 3], [data(rank), data(0)]
            results = calls.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], tensors, name)
            check(list(map(calls.wait_tensor, results)), [data(0, 0), data(peers[1])])
        columns = torch.ops._dtensor.shard_dim_alltoall(out.view(5, 3)[rank, None], 0, 1, name)
        check(calls.wait_tensor(columns), out.view(5, 3)[:3, rank, None])


@on_one_host
def test_a_callback_may_wait_for_the_chained_future_of_a_later_call(world, group):
    if world.rank != 0:
        world.barrier()
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in "ab")
    half = second.then(lambda f: f.value()[0] / 2)
    total = first.then(lambda f: f.value()[0] + half.wait())
    if world.rank == 0:
        world.barrier()
    assert total.wait().item() == 4.5


@on_one_host
def test_sparse_calls_on_one_tensor_run_in_order(group):
    tensor = torch.ones(1).to_sparse()
    for work in [dist.all_reduce(tensor, async_op=True) for _ in range(2)]:
        work.wait()
    check(tensor.to_dense(), torch.tensor([9.0]))


@on_one_host
def test_a_broadcast_only_reads_its_source(world, group):
    tensor = torch.ones(1).expand(3) if world.rank == 0 else torch.zeros(3)
    dist.broadcast(tensor, 0)
    check(tensor, torch.ones(3))
    assert group._get_sequence_number_for_group() == 1


@on_one_host
def test_a_graph_waits_for_an_eager_call(world, group):
    count = torch._C._distributed_c10d._get_work_registry_size
    tensors, before = (torch.ones(1), torch.ones(1)), count()
    if world.rank != 0:
        world.barrier()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        registered = count()
        if world.rank == 0:
            world.barrier()
        check(torch.ops._c10d_functional.wait_tensor(tensors[0]), torch.tensor([3.0]))
        works[1].wait()
        assert (registered, count()) == (before + 2, before)


@on_one_host
def test_calls_that_nobody_waits_for_free_their_storage(group):
    storages = []
    for _ in range(30):
        whole = torch.ones(1000)
        storages.append(StorageWeakRef(whole.untyped_storage()))
        dist.all_reduce(whole[:1], async_op=True)
        dist.barrier()
    assert all(storage.expired() for storage in storages[:15])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
@pytest.mark.parametrize("n", LENGTHS)
def test_gather_into_one_tensor(world, group, n):
    rows = torch.arange(3.0 * n)
    whole = torch.zeros(3 * n) if world.rank == 1 else None
    dist.gather_single(rows.view(3, n)[world.rank], whole, 1)
    assert whole is None or torch.equal(whole, rows)


@pytest.mark.skipif(not hasattr(functional, "gather"), reason="this torch has no functional gather")
@pytest.mark.parametrize("n", LENGTHS)
def test_rooted_functional_collectives(world, group, n):
    rank, rows = world.rank, torch.arange(3.0 * n)
    own = rows.view(3, n)[rank]
    assert torch.equal(functional.gather(own, 2, group), rows * (rank == 2))
    assert torch.equal(functional.scatter(rows * rank, 1, group), own)
    assert torch.equal(functional.reduce(rows, 0, "sum", group), rows * 3 * (rank == 0))
