"""A Lightning 2 program. Its arguments are the backend and the number of ranks."""

import sys

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

from torch_distributed.training import error, mlp, sgd


class Module(lightning.LightningModule):
    """A sample is the key of a batch: a number, and the rank that the sampler gives it to."""

    def __init__(self):
        super().__init__()
        self.network = mlp()

    def loader(self, numbers):
        keys = [(number, rank) for number in numbers for rank in range(self.trainer.world_size)]
        return DataLoader(keys, batch_size=None, sampler=DistributedSampler(keys, shuffle=False))

    def train_dataloader(self):
        return self.loader(range(8))

    def val_dataloader(self):
        return self.loader([100])

    def training_step(self, key, _):
        return error(self.network, *key)

    def validation_step(self, key, _):
        self.log("loss", error(self.network, *key), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return sgd(self.parameters())


def main(backend, size):
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=backend),
        accelerator="cpu",
        devices=size,
        precision="64-true",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint("checkpoints", "best", monitor="loss")],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Module())
    result = {
        "backend": str(dist.get_backend()),
        "weights": module.network.state_dict(),
        "loss": trainer.callback_metrics["loss"].item(),
    }
    torch.save(result, f"rank{trainer.global_rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
