"""The optimizer when ranks disagree, raise or are lost."""

import pytest
import torch
from torch import nn

import hvdlib
from hvdlib.torch import DistributedOptimizer
from torch_adapter.reference import (
    STEPS,
    OnRanks,
    assert_same_training,
    batch,
    error,
    loss_of,
    mlp,
    plain_training,
    sgd,
    unrelated_loss,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("small_buckets")]


def test_optimizers_with_different_parameters_are_a_mismatch(hvd, world):
    model = mlp(0, (5, 7, 4 if world.rank == 1 else 3))
    optimizer = DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    with pytest.raises(hvd.MismatchError, match=r"rank 1: 2\.weight, torch.float64 \[4, 7\]"):
        error(model, 0).backward()
    del optimizer
    assert_same_training(world, plain_training)


def test_discarding_reduced_gradients_on_one_rank_is_a_mismatch(hvd, world):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    error(model, world.rank).backward()
    if world.rank == 1:
        optimizer.zero_grad()
    with pytest.raises(hvd.MismatchError, match=r"zero_grad\(\) on rank 1 discarded"):
        optimizer.step()


@pytest.mark.parametrize("zeroed_by", ["optimizer", "module", "module, in place"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_missed_pass_that_is_discarded_unsynchronized_is_a_mismatch(hvd, world, zeroed_by, bias):
    """Rank 1's second pass goes with the others' first, so it is discarded with theirs."""
    model = nn.Linear(5, 3, bias).double()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    (unrelated_loss() if world.rank == 1 else error(model, world.rank)).backward()
    (optimizer if zeroed_by == "optimizer" else model).zero_grad("in place" not in zeroed_by)
    if world.rank == 1:
        error(model, world.rank).backward()
    with pytest.raises(hvd.MismatchError, match=r"call synchronize\(\) first"):
        optimizer.step() if world.rank == 1 else error(model, world.rank).backward()


def failing_pass(model, fails):
    def explode(_):
        raise MemoryError

    hidden = model[0](batch(0))
    if fails:
        hidden.register_hook(explode)
    model[1:](hidden).sum().backward()


@pytest.mark.parametrize("zeroed_by", ["optimizer", "module"])
def test_training_goes_on_after_backward_has_raised_on_all_ranks(hvd, world, zeroed_by):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        for step in STEPS:
            with pytest.raises(MemoryError):
                failing_pass(model, True)
            (optimizer if zeroed_by == "optimizer" else model).zero_grad()
            run.loss(loss_of(model), step).backward()
            optimizer.step()
            run.record(model)

    assert_same_training(world, program)


def test_peers_hear_that_backward_has_raised_on_one_rank(hvd, world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        run.train(optimizer, model, loss_of(model))
        if isinstance(run, OnRanks):
            with pytest.raises(MemoryError if world.rank == 1 else RuntimeError) as caught:
                failing_pass(model, world.rank == 1)
            assert world.rank == 1 or caught.value.ranks == [1]
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


def test_a_rank_may_report_its_failed_pass_while_its_buckets_are_unmatched(hvd, world):
    model = mlp()
    OnRanks().train(
        optimizer := hvd.DistributedOptimizer(sgd(model.parameters())), model, loss_of(model)
    )
    optimizer.zero_grad()
    with pytest.raises(MemoryError if world.rank == 1 else hvd.HorovodInternalError):
        failing_pass(model, True) if world.rank == 1 else model[0](batch(0)).sum().backward()
    assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == world.size


def test_a_lost_peer_is_an_error_in_backward_and_a_restart_recovers(start, world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        run.train(optimizer, model, loss_of(model))
        if isinstance(run, OnRanks):
            if world.rank != 2:
                with pytest.raises(hvdlib.PeerLostError, match="rank 2"):
                    error(model, 0).backward()
                optimizer.zero_grad()
            hvdlib.shutdown()
            start()
        run.train(optimizer, model, loss_of(model))

    start()
    assert_same_training(world, program)


@pytest.mark.parametrize("afterwards", ["step", "zero_grad"])
@pytest.mark.parametrize("wait", ["blocking", "handle"])
def test_a_round_that_fails_while_a_rank_waits_in_another_collective(hvd, world, wait, afterwards):
    """Rank 1's pass raises, and rank 2 has none. The collective is not to blame."""

    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()))
        run.train(optimizer, model, loss_of(model))
        if isinstance(run, OnRanks):
            optimizer.zero_grad()
            if world.rank != 2:
                with pytest.raises(MemoryError if world.rank else hvd.HorovodInternalError):
                    failing_pass(model, world.rank == 1)
                optimizer.zero_grad()
            one = torch.ones(())
            if wait == "handle":
                assert hvd.synchronize(hvd.allreduce_async(one, op=hvd.Sum)) == 3
            else:
                assert hvd.allreduce(one, op=hvd.Sum) == 3
            if world.rank == 2 and afterwards == "step":
                with pytest.raises(hvd.HorovodInternalError, match="raised on rank 1"):
                    optimizer.step()
        run.train(optimizer, model, loss_of(model))

    assert_same_training(world, program)


def test_all_ranks_hear_that_one_has_detached_an_optimizer_that_they_use(hvd, world):
    model = mlp()
    optimizer = DistributedOptimizer(sgd(model.parameters()))
    if world.rank == 0:
        optimizer.detach()
    with pytest.raises(hvd.HorovodInternalError, match="lacks a DistributedOptimizer"):
        error(model, 0).backward() if world.rank else hvd.barrier()
    hvd.shutdown()
