"""A Lightning 1.9 program. Its argument is JSON, with options of the Trainer and a few more."""

import json
import sys

import horovod.torch as hvd
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from clients.model import DECAY, batches, loss, network, sgd


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network(seed=hvd.rank())
        self.loss = None

    def training_step(self, batch, _):
        return loss(self.network, batch)

    def on_validation_start(self):
        self.trainer.strategy.join()

    def validation_step(self, batch, _):
        return loss(self.network, batch)

    def validation_epoch_end(self, losses):
        # Lightning ignores sync_dist=True unless torch.distributed is initialised.
        self.loss = self.trainer.strategy.reduce(torch.stack(losses).mean()).item()

    def configure_optimizers(self):
        optimizer = sgd(self.network)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, DECAY)]


def fit(epochs, counts, resume=None, bare=False, **options):
    trainer = pl.Trainer(
        strategy="horovod",
        accelerator="cpu",
        precision=64,
        max_epochs=epochs,
        replace_sampler_ddp=False,
        logger=False,
        enable_progress_bar=False,
        callbacks=[pl.callbacks.ModelCheckpoint("checkpoints", save_last=True)] * (not bare),
        enable_checkpointing=not bare,
        limit_val_batches=0 if bare else None,
        **options,
    )
    module, rank = Classifier(), hvd.rank()
    data = batches(rank, counts[rank]), batches(10 + rank, 2)
    trainer.fit(module, *(DataLoader(part, batch_size=None) for part in data), ckpt_path=resume)
    return {"weights": module.network.state_dict(), "loss": module.loss}


if __name__ == "__main__":
    result = fit(**json.loads(sys.argv[1]))
    torch.save(result, f"rank{hvd.rank()}.pt")
