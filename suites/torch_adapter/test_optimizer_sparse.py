import pytest
import torch
from torch import nn

from hvdlib.torch import Average, Sum
from torch_adapter.reference import (
    assert_same_training,
    mlp,
    sgd,
    unrelated_loss,
)

pytestmark = [pytest.mark.ranks(3), pytest.mark.usefixtures("hvd", "small_buckets")]


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("algorithm", ["SGD", "SparseAdam", "Adagrad"])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("op", [Average, Sum], ids=["average", "sum"])
def test_sparse_embeddings_with_uneven_or_absent_gradients(world, op, algorithm, sparse_as_dense):
    def program(run):
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(9, 3, sparse=True) for _ in range(2)).double()
        plain = getattr(torch.optim, algorithm)(tables.parameters(), lr=0.1)
        optimizer = run.wrap(plain, op=op, sparse_as_dense=sparse_as_dense)

        def loss(rank, step):
            rows = torch.tensor([1, 1, step, 8 - rank][: (rank + step) % 5], dtype=torch.int64)
            return unrelated_loss() if rank == step else tables[0](rows).sin().sum()

        for step in range(5):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for part in range(1 + step % 2):
                run.loss(loss, step + part).backward()
            optimizer.step()
            run.record(tables)
            assert tables[0].weight.grad.is_sparse
            assert tables[1].weight.grad is None

    assert_same_training(world, program)


def test_a_gradient_that_is_sparse_on_some_ranks_or_steps(world):
    def program(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters(), momentum=0, weight_decay=0))

        def loss(rank, step):
            rows = torch.tensor([rank, step])
            looked_up = nn.functional.embedding(rows, model[0].weight, sparse=rank < step % 4)
            return model[2:](looked_up.repeat(1, 2)[:, :7]).square().sum()

        run.train(optimizer, model, loss, range(6))

    assert_same_training(world, program)
