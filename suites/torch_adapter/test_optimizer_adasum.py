import copy

import pytest
import torch

from hvdlib.torch import Adasum, DistributedOptimizer
from torch_adapter.reference import (
    STEPS,
    OnRanks,
    error,
    loss_of,
    mlp,
    sgd,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("small_buckets")]


def adasum(changes):
    if len(changes) == 1:
        return changes[0]
    a, b = adasum(changes[: len(changes) // 2]), adasum(changes[len(changes) // 2 :])
    dot = (a * b).sum()
    return (1 - dot / (2 * a.square().sum())) * a + (1 - dot / (2 * b.square().sum())) * b


@pytest.mark.ranks(1, 2, 4)
def test_adasum_combines_the_updates_of_local_optimizers(hvd, world):
    model, replicas = mlp(), [mlp() for _ in range(world.size)]
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.1), op=Adasum)
    locals_ = [torch.optim.Adam(replica.parameters(), lr=0.1) for replica in replicas]
    for step in STEPS:
        start = copy.deepcopy(replicas[0].state_dict())
        for rank, (replica, local) in enumerate(zip(replicas, locals_, strict=True)):
            local.zero_grad()
            error(replica, rank, step).backward()
            local.step()
        expected = {
            name: value + adasum([replica.state_dict()[name] - value for replica in replicas])
            for name, value in start.items()
        }
        for replica in replicas:
            replica.load_state_dict(expected)
        OnRanks().train(optimizer, model, loss_of(model), [step])
        torch.testing.assert_close(model.state_dict(), expected)
    assert hvd.diverged_parameters(model.state_dict()) == []
    with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
        pass


def test_adasum_on_three_ranks_is_refused_and_moves_no_weight(hvd, world):
    model = mlp()
    with pytest.raises(NotImplementedError, match="power of two"):
        OnRanks().train(
            DistributedOptimizer(sgd(model.parameters()), op=Adasum), model, loss_of(model)
        )
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_with_adasum_an_overflow_on_one_rank_makes_all_skip_that_step(hvd, world):
    model, scaler = mlp().float(), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = DistributedOptimizer(sgd(model.parameters()), op=Adasum)
    for step in STEPS:
        before = model[0].weight.clone()
        optimizer.zero_grad()
        overflow = 1e38 if (world.rank, step) == (1, 2) else 1
        scaler.scale(error(model, world.rank, step, dtype=torch.float32) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model[0].weight, before) == (step == 2)
    assert scaler.get_scale() == 32
    assert hvd.diverged_parameters(model.state_dict()) == []
