"""Fine-tunes a small pretrained Hugging Face model, with checkpoints to resume from.

The model learns to tell which of four modules of Python's standard library a line of
documentation comes from, so there is no data set to download.

    pip install transformers
    mpirun -np 2 python examples/finetune.py --epochs 1
    mpirun -np 2 python examples/finetune.py --epochs 3    # resumes after epoch 1
"""

import argparse
import importlib
import inspect
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers  # type: ignore[import-not-found, unused-ignore]
from torch import nn

import hvdlib.torch as hvd

TOPICS = ["argparse", "decimal", "logging", "threading"]
LINES_PER_TOPIC = 120
HELD_OUT = 96
BATCH = 16  # over all ranks
WARM_UP_STEPS = 8

Example = tuple[str, int]


def documentation(topic: str) -> list[str]:
    members = list(vars(importlib.import_module(topic)).values())
    members += [m for owner in members if inspect.isclass(owner) for m in vars(owner).values()]
    texts = (member.__doc__ for member in members if callable(member))
    lines = {line.strip() for text in texts if isinstance(text, str) for line in text.splitlines()}
    return sorted(line for line in lines if len(line.split()) >= 6)


def load() -> list[Example]:
    """The same shuffled examples on every rank."""
    chooser, examples = random.Random(0), []
    for label, topic in enumerate(TOPICS):
        lines = documentation(topic)
        chosen = chooser.sample(lines, min(len(lines), LINES_PER_TOPIC))
        examples += [(line, label) for line in chosen]
    chooser.shuffle(examples)
    return examples


def classify(model: nn.Module, tokenizer: Any, examples: list[Example]) -> Any:
    """The logits and labels of this rank's share of the examples."""
    lines, labels = zip(*examples[hvd.rank() :: hvd.size()], strict=True)
    tokens = tokenizer(list(lines), padding=True, truncation=True, return_tensors="pt")
    return model(**tokens).logits, torch.tensor(labels)


@torch.no_grad()
def accuracy(model: nn.Module, tokenizer: Any, examples: list[Example]) -> float:
    logits, labels = classify(model.eval(), tokenizer, examples)
    return int(hvd.allreduce((logits.argmax(1) == labels).sum(), op=hvd.Sum)) / len(examples)


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, schedule: Any) -> int:
    """Only rank 0 reads the checkpoint. Returns the number of finished epochs."""
    progress = (0, schedule.state_dict())
    if hvd.rank() == 0 and path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        progress = (saved["epoch"], saved["schedule"])
        print(f"resuming after epoch {saved['epoch']}", flush=True)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    epoch, schedule_state = hvd.broadcast_object(progress, root_rank=0)
    schedule.load_state_dict(schedule_state)
    return int(epoch)


def save(path: Path, epoch: int, **parts: Any) -> None:
    # Renamed into place, so that a job killed while saving keeps its previous checkpoint.
    partial = path.with_name(path.name + ".partial")
    torch.save({"epoch": epoch} | {key: part.state_dict() for key, part in parts.items()}, partial)
    partial.replace(path)


def main() -> int:
    parser = argparse.ArgumentParser(description="Fine-tunes a Hugging Face model.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, default=Path("finetune.pt"))
    options = parser.parse_args()

    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    examples = load()
    held_out, training = examples[:HELD_OUT], examples[HELD_OUT:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(TOPICS)
    )
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    optimizer = hvd.DistributedOptimizer(adamw, model.named_parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARM_UP_STEPS)

    for epoch in range(resume(options.checkpoint, model, optimizer, schedule), options.epochs):
        # Seeded by epoch, so that a resumed job goes on exactly as an uninterrupted one would.
        torch.manual_seed(epoch * hvd.size() + hvd.rank())
        order = random.Random(epoch).sample(training, len(training))
        model.train()
        for start in range(0, len(order) - BATCH + 1, BATCH):
            optimizer.zero_grad()
            logits, labels = classify(model, tokenizer, order[start : start + BATCH])
            torch.autograd.backward(nn.functional.cross_entropy(logits, labels))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        score = accuracy(model, tokenizer, held_out)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: held-out accuracy {score:.1%}", flush=True)
            save(options.checkpoint, epoch + 1, model=model, optimizer=optimizer, schedule=schedule)

    diverged = hvd.diverged_parameters(model.named_parameters())
    if hvd.rank() == 0:
        print(f"diverged: {diverged}" if diverged else "all ranks hold identical weights")
    return 1 if diverged else 0


if __name__ == "__main__":
    sys.exit(main())
