"""Fine-tunes a small Hugging Face model with FSDP2, on torch.distributed's hvdlib backend.

Each rank holds a share of the weights, of their gradients and of the optimizer's state. Only the
backend's name ties this to hvdlib. The task and its data are those of finetune.py.

    pip install transformers
    hvdrun -np 2 python examples/finetune_fsdp.py --epochs 1
    torchrun --nproc-per-node 3 examples/finetune_fsdp.py --epochs 3    # resumes, on any number
"""

import argparse
import random
import time
from pathlib import Path
from typing import Any

import finetune
import torch
import torch.distributed as dist
import transformers  # type: ignore[import-not-found, unused-ignore]
from finetune import BATCH, HELD_OUT, TOPICS, Example
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def shard(model: nn.Module) -> None:
    """Each block is gathered only while it computes."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for block in max(stacks, key=len):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def classify(model: nn.Module, tokenizer: Any, examples: list[Example]) -> Any:
    """The logits and labels of this rank's share of the examples."""
    lines, labels = zip(*examples[dist.get_rank() :: dist.get_world_size()], strict=True)
    tokens = tokenizer(list(lines), padding=True, truncation=True, return_tensors="pt")
    return model(**tokens).logits, torch.tensor(labels)


@torch.no_grad()
def accuracy(model: nn.Module, tokenizer: Any, examples: list[Example]) -> float:
    logits, labels = classify(model.eval(), tokenizer, examples)
    correct = (logits.argmax(1) == labels).sum()
    dist.all_reduce(correct)
    return int(correct) / len(examples)


def state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Each rank reads only its share. Returns the number of finished epochs."""
    # A checkpoint's metadata is written last, so one that a killed job left half made is passed by.
    finished = [int(path.parent.name) for path in folder.glob("*/.metadata")]
    if not finished:
        return 0
    saved = state(model, optimizer)
    load(saved, checkpoint_id=folder / str(max(finished)))
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    report(f"resuming after epoch {max(finished)}")
    return max(finished)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a Hugging Face model with FSDP2.")
    parser.add_argument("--backend", default="hvdlib", help="or gloo, to compare")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoints", type=Path, default=Path("finetune_fsdp"))
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    if size > BATCH:
        parser.error(f"a batch has examples for only {BATCH} ranks")
    torch.set_num_threads(1)
    torch.manual_seed(0)  # Each rank keeps its share of the new head, so all must draw the same.
    examples = finetune.load()
    held_out, training = examples[:HELD_OUT], examples[HELD_OUT:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(TOPICS)
    )
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    for epoch in range(resume(options.checkpoints, model, optimizer), options.epochs):
        # Seeded by epoch, so that a resumed job goes on exactly as an uninterrupted one would.
        torch.manual_seed(epoch * size + rank)
        order = random.Random(epoch).sample(training, len(training))
        model.train()
        began = time.perf_counter()
        for start in range(0, len(order) - BATCH + 1, BATCH):
            optimizer.zero_grad()
            logits, labels = classify(model, tokenizer, order[start : start + BATCH])
            # FSDP averages over the ranks, whose shares may differ in size.
            loss = nn.functional.cross_entropy(logits, labels, reduction="sum") * size / BATCH
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        seconds = time.perf_counter() - began
        score = accuracy(model, tokenizer, held_out)
        report(f"epoch {epoch + 1}: held-out accuracy {score:.1%} after {seconds:.1f} s")
        save(state(model, optimizer), checkpoint_id=options.checkpoints / str(epoch + 1))

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
