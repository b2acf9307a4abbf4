"""FSDP2, tensor and pipeline parallelism, and sharded checkpoints, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from torch_distributed.backends import on_each_backend
from torch_distributed.training import (
    STEPS,
    assert_close,
    assert_same_weights,
    batch,
    error,
    mlp,
    sgd,
    train,
    weights,
)

pytestmark = pytest.mark.ranks(2, 3)


def all_ranks():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(model, mesh=None, **options):
    for part in [*model[::2], model]:
        fully_shard(part, mesh=mesh or all_ranks(), **options)
    return model


@pytest.mark.parametrize("reshard", [True, False], ids=["resharding", "gathering once"])
def test_fsdp_with_clipping(world, default_group, reshard):
    model = train(sharded(mlp(), reshard_after_forward=reshard), [world.rank], clip=1.0)
    assert model[0].weight.to_local().shape[0] < model[0].weight.shape[0]
    assert_same_weights(model, train(mlp(), range(world.size), clip=1.0))


def test_fsdp_with_layers_of_megabytes(world, default_group):
    widths = (5, 601, 500, 2)
    model = train(sharded(mlp(0, widths)), [world.rank])
    assert_same_weights(model, train(mlp(0, widths), range(world.size)))


def test_fsdp_accumulates_without_communication(world, default_group):
    def accumulate(model, step, rank):
        model.set_requires_gradient_sync(False)
        error(model, 100 + step, rank).backward()
        model.set_requires_gradient_sync(True)
        return error(model, step, rank)

    def both(model, step, rank):
        return error(model, 100 + step, rank) + error(model, step, rank)

    model = train(sharded(mlp()), [world.rank], accumulate)
    assert_same_weights(model, train(mlp(), range(world.size), both))


def test_fsdp_in_mixed_precision_as_on_gloo(world):
    def script():
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float64)
        return weights(train(sharded(mlp(), mp_policy=policy), [world.rank]))

    assert_close(*on_each_backend(world, script))


@pytest.mark.ranks(4)
def test_fsdp_replicated_over_a_second_dimension(world, default_group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    assert_same_weights(train(sharded(mlp(), mesh), [world.rank]), train(mlp(), range(4)))


def test_tensor_parallel_layers(default_group):
    widths = (5, 12, 6, 18)
    plan = {
        "0": ColwiseParallel(),
        "2": RowwiseParallel(),
        "4": ColwiseParallel(output_layouts=Replicate()),
    }
    model = parallelize_module(mlp(0, widths), all_ranks(), plan)
    assert_same_weights(train(model, [0]), train(mlp(0, widths), [0]))


def test_tensor_parallel_embedding_sequence_and_loss(default_group):
    def language_model():
        layers = mlp(0, (4, 12, 4, 18))
        return nn.Sequential(nn.Embedding(18, 4), nn.LayerNorm(4), *layers).double()

    def loss(model, step, _):
        tokens = torch.randint(18, (2, 7), generator=torch.Generator().manual_seed(step))
        return nn.functional.cross_entropy(
            model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        )

    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(output_layouts=Shard(1)),
        "6": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    model = parallelize_module(language_model(), all_ranks(), plan)
    with loss_parallel():
        train(model, [0], loss)
    assert_same_weights(model, train(language_model(), [0], loss))


def test_a_dtensor_goes_between_placements(world, default_group):
    mesh, expected = all_ranks(), batch(0, shape=(7, 5))
    tensor = distribute_tensor(batch(world.rank, shape=(7, 5)), mesh, [Shard(0)])
    assert_close(tensor.redistribute(mesh, [Shard(1)]).full_tensor(), expected)
    columns = tensor.sum(0)
    assert columns.placements == (Partial(),)
    assert_close(columns.redistribute(mesh, [Shard(0)]).full_tensor(), expected.sum(0))
    assert_close(tensor.max().full_tensor(), expected.max())


@pytest.mark.parametrize(
    ("name", "stages_per_rank"),
    [("GPipe", 1), ("1F1B", 1), ("Interleaved1F1B", 2), ("InterleavedZeroBubble", 2)],
)
def test_a_pipeline(world, default_group, name, stages_per_rank):
    count, shape = world.size * stages_per_rank, (12, 5)

    def blocks():
        return nn.Sequential(*(mlp(seed, (5, 6, 5)) for seed in range(count)))

    def loss(model, step, _):
        return nn.functional.mse_loss(model(batch(step, shape=shape)), batch(step, 1, shape=shape))

    model, own = blocks(), slice(world.rank, None, world.size)
    stages = [
        pipelining.PipelineStage(model[index], index, count, torch.device("cpu"))
        for index in range(count)[own]
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if stages_per_rank > 1 else stages[0], 6, loss_fn=nn.functional.mse_loss
    )
    optimizer = sgd(model[own].parameters())
    for step in STEPS:
        optimizer.zero_grad()
        inputs = [batch(step, shape=shape)] if world.rank == 0 else []
        schedule.step(*inputs, target=batch(step, 1, shape=shape))
        optimizer.step()
    assert_same_weights(model[own], train(blocks(), [0], loss)[own])


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))


def restored(model, folder, **options):
    optimizer = sgd(model.parameters())
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder, **options)
    states.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return model, optimizer


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("how", ["save", "async_save"])
def test_training_resumes_from_a_checkpoint(world, default_group, how):
    everyone, later = range(world.size), range(4, 8)
    model = sharded(mlp())
    optimizer = sgd(model.parameters())
    train(model, [world.rank], error, optimizer)
    if how == "save":
        dcp.save(state_of(model, optimizer), checkpoint_id=world.tmp_path)
    else:
        # Its thread makes collectives while training goes on, so it needs a group of its own.
        saving = dcp.async_save(
            state_of(model, optimizer), checkpoint_id=world.tmp_path, process_group=dist.new_group()
        )
        train(model, [world.rank], error, optimizer, later)
        saving.result()

    reference = train(mlp(), everyone, steps=range(8))
    model, optimizer = restored(sharded(mlp(seed=1)), world.tmp_path)
    assert_same_weights(train(model, [world.rank], error, optimizer, later), reference)
    model, optimizer = restored(mlp(seed=1), world.tmp_path, no_dist=True)
    assert_same_weights(train(model, everyone, error, optimizer, later), reference)


def test_a_whole_state_is_spread_from_the_first_rank_and_gathered(world, default_group):
    model, expected = sharded(mlp(seed=1)), mlp().state_dict()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, dict(expected) if world.rank == 0 else {}, options=options)
    options = states.StateDictOptions(full_state_dict=True)
    assert_close(states.get_model_state_dict(model, options=options), expected)
