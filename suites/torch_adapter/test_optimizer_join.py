"""`join` leaves all ranks with the same weights, state and gradients."""

import pytest
import torch

from hvdlib.torch import Average, Sum
from torch_adapter.reference import (
    OnRanks,
    assert_same_training,
    batch,
    error,
    mlp,
    one_weight,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd", "small_buckets")]
both_ops = pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])


@both_ops
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("logs", [False, True])
def test_join_leaves_equal_weights_and_state_even_within_a_window(hvd, world, op, passes, logs):
    def program(run):
        model, on_ranks = mlp(), isinstance(run, OnRanks)
        plain = torch.optim.Adam(model.parameters(), 0.05)
        optimizer = run.wrap(plain, op=op, backward_passes_per_step=passes)
        for batches in ([1, 4, 5], [5, 0, 3], [3, 3, 3]):

            def loss(rank, index, batches=batches):
                return error(model, rank, index) * (index < batches[rank])

            for index in range(batches[world.rank] if on_ranks else max(batches)):
                run.loss(loss, index).backward()
                if logs and on_ranks:
                    hvd.allreduce(batch(0), name="loss")
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            if on_ranks:
                hvd.join()
            optimizer.step()  # on the unfinished window
            optimizer.zero_grad()
            run.record(
                model, *(state["exp_avg"] for state in map(plain.state.get, model.parameters()))
            )

    assert_same_training(world, program)


def test_a_scheduler_that_missed_steps_in_join_is_an_error(hvd, world):
    _, optimizer = one_weight(1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def epoch():
        for _ in range(2 + world.rank):
            optimizer.step()
            scheduler.step()
        hvd.join()

    epoch()
    with pytest.raises(hvd.DivergenceError, match=r"join\(\) missed steps of its scheduler"):
        epoch()


def test_join_passes_over_an_optimizer_that_one_rank_has_kept_from_an_earlier_job(
    hvd, start, world
):
    kept = [one_weight(1) for _ in range(world.rank)]
    hvd.shutdown()
    start()
    assert hvd.join() in range(world.size)
    assert hvd.allreduce(torch.tensor(len(kept)), op=Sum) == 3


@pytest.mark.parametrize("touch", [torch.Tensor.numpy, torch.Tensor.neg_])
def test_gradients_that_are_read_or_changed_after_the_last_step_before_join(hvd, world, touch):
    weight, optimizer = one_weight(1000)
    for _ in range(1 + world.rank):
        optimizer.zero_grad()
        (weight * 3).sum().backward()
        optimizer.step()
        touch(weight.grad)
    hvd.join()
    assert weight.tolist() == [-6] * 1000
