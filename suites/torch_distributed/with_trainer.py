"""A program for Hugging Face's Trainer. Its argument is the backend."""

import sys

import torch
import torch.distributed as dist
import transformers

ROWS, STEPS, ACCUMULATED = 2, 3, 2  # ROWS is for each rank and forward pass
RATE, CLIP = 0.5, 0.7


def language_model(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    no_dropout = {f"{place}_pdrop": 0.0 for place in ("resid", "embd", "attn")}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


def texts(count, seed=0):
    """Rows have different numbers of labels, which the ranks must add up to weigh their losses."""
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(seed))
    ignored = torch.arange(8) <= (torch.arange(count) % 5)[:, None]
    return {"input_ids": tokens, "labels": tokens.masked_fill(ignored, -100)}


def main(backend):
    # On CPUs `ddp_backend` can only be Gloo or MPI, but a group that exists is used as it is.
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        per_device_train_batch_size=ROWS,
        per_device_eval_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATED,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
    )
    data = torch.utils.data.StackDataset(**texts(STEPS * ACCUMULATED * ROWS * size))
    trainer = transformers.Trainer(language_model(seed=rank), arguments, train_dataset=data)
    loss = trainer.train().training_loss
    logits = trainer.predict(torch.utils.data.StackDataset(**texts(7, seed=1))).predictions
    result = {
        "backend": str(dist.get_backend(trainer.model_wrapped.process_group)),
        "weights": trainer.model.state_dict(),
        "loss": loss,
        "logits": torch.as_tensor(logits),
    }
    torch.save(result, f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
