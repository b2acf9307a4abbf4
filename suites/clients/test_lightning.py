import json
from importlib.metadata import distributions

import pytest

# Lightning 2 has the same name, and no Horovod strategy.
HAS_STRATEGY = any(
    found.version.startswith("1.") for found in distributions(name="pytorch-lightning")
)

pytestmark = [
    pytest.mark.extended,
    pytest.mark.ranks(1, timeout=300),
    pytest.mark.skipif(not HAS_STRATEGY, reason="needs Horovod's clients"),
]


def assert_equals_one_process(
    results, epochs, counts, accumulate_grad_batches=1, gradient_clip_val=None
):
    """The strategy multiplies the rate by the size. It also claims to handle accumulation, so
    Lightning steps after every batch, on the sum of the window so far."""
    import torch

    from clients.model import DECAY, RATE, assert_same_weights, batches, loss, network, sgd

    model = network(seed=0)
    optimizer = sgd(model, 2 * RATE)
    data = [batches(rank, count) for rank, count in enumerate(counts)]
    for _ in range(epochs):
        for number in range(max(counts)):
            if number % accumulate_grad_batches == 0:
                optimizer.zero_grad()
            total = sum(loss(model, own[number]) for own in data if number < len(own))
            (total / 2 / accumulate_grad_batches).backward()
            if gradient_clip_val:
                torch.nn.utils.clip_grad_norm_(model.parameters(), gradient_clip_val)
            optimizer.step()
        optimizer.param_groups[0]["lr"] *= DECAY
    assert_same_weights(results, model)
    return sum(loss(model, batch).item() for rank in (10, 11) for batch in batches(rank, 2)) / 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.1},
        {"accumulate_grad_batches": 2},
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1},
        {"counts": [2, 4]},
        {"counts": [4, 1]},
    ],
    ids=[
        "plain",
        "clipping",
        "accumulation",
        "both, with a short window",
        "0 ends early",
        "1 ends early",
    ],
)
def test_fit_with_validation_and_a_scheduler(run, options):
    options = {"epochs": 3, "counts": [4, 4], **options}
    results = run("with_lightning", json.dumps(options))
    validation = assert_equals_one_process(results, **options)
    assert [result["loss"] for result in results] == pytest.approx([validation] * 2)


def test_uneven_batches_with_only_the_join_of_the_strategys_teardown(run):
    options = {"epochs": 1, "counts": [1, 4]}
    results = run("with_lightning", json.dumps({**options, "bare": True}))
    assert_equals_one_process(results, **options)


def test_resuming_from_a_checkpoint(run):
    run("with_lightning", json.dumps({"epochs": 1, "counts": [4, 4]}))
    options = {"epochs": 3, "counts": [4, 4]}
    results = run("with_lightning", json.dumps({**options, "resume": "checkpoints/last.ckpt"}))
    assert_equals_one_process(results, **options)
