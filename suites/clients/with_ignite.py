"""A pytorch-ignite program. Its argument says how the ranks are started."""

import sys

import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from clients.model import network, rows, sgd


def work(_local_rank):
    rank = idist.get_rank()
    model = idist.auto_model(network(seed=rank))
    optimizer = idist.auto_optim(sgd(model))
    loader = idist.auto_dataloader(TensorDataset(*rows(0, 32)), batch_size=8, shuffle=False)
    create_supervised_trainer(model, optimizer, cross_entropy).run(loader, max_epochs=2)
    metrics = {"accuracy": Accuracy(), "loss": Loss(cross_entropy)}
    own = torch.tensor([rank + 2.0])
    idist.barrier()
    result = {
        "place": (idist.backend(), rank, idist.get_world_size()),
        "weights": model.state_dict(),
        "metrics": create_supervised_evaluator(model, metrics).run(loader).metrics,
        "reduced": [
            float(idist.all_reduce(own, op)) for op in ("SUM", "AVERAGE", "MAX", "PRODUCT")
        ],
        "gathered": [idist.all_gather(own).tolist(), idist.all_gather(f"rank {rank}")],
        "objects": idist.all_gather({"rank": rank}),
        "in a group": idist.all_gather(own, group=[1]).tolist(),
        "broadcast": [float(idist.broadcast(own, src=1)), idist.broadcast(f"rank {rank}", src=1)],
    }
    torch.save(result, f"rank{rank}.pt")


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        idist.spawn("horovod", work, args=(), nproc_per_node=2)
    else:
        count = 2 if sys.argv[1] == "Parallel" else None
        with idist.Parallel(backend="horovod", nproc_per_node=count) as parallel:
            parallel.run(work)
