"""Hugging Face's Trainer and Lightning 2 train as one process does, with no import of hvdlib."""

import sys

import pytest
import torch

from jobs.job import clean_environment, run_job, tool
from torch_distributed.backends import BACKEND
from torch_distributed.training import assert_close, error, mlp, train

pytestmark = pytest.mark.ranks(1, timeout=300)

STARTS = [("hvdrun", 2), pytest.param("torchrun", 3, marks=pytest.mark.extended)]


@pytest.fixture
def run(tmp_path):
    """Runs a module of this folder, and gives what each rank saved."""

    def run(launcher, size, module, *arguments):
        start = {
            "hvdrun": [tool("hvdrun"), "-np", str(size), sys.executable],
            "torchrun": [
                *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
                *("--local-addr=127.0.0.1", f"--nproc-per-node={size}"),
            ],
            "itself": [sys.executable],
        }[launcher]
        done = run_job(
            [*start, "-m", f"torch_distributed.{module}", BACKEND, *arguments],
            cwd=tmp_path,
            env=clean_environment(OMP_NUM_THREADS=1, HF_HUB_OFFLINE=1),
            timeout=None,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        results = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(size)]
        for result in results:
            assert result["backend"] == BACKEND
            torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
        return results

    return run


@pytest.mark.parametrize(("launcher", "size"), STARTS)
def test_trainer_accumulates_clips_saves_and_predicts(run, tmp_path, launcher, size):
    from torch_distributed.with_trainer import (
        ACCUMULATED,
        CLIP,
        RATE,
        ROWS,
        STEPS,
        language_model,
        texts,
    )

    results = run(launcher, size, "with_trainer")

    model, rows, losses = language_model(seed=0), ACCUMULATED * ROWS * size, []

    def loss(model, step, _):
        batch = {name: data.split(rows)[step] for name, data in texts(STEPS * rows).items()}
        losses.append(model(**batch).loss)
        return losses[-1]

    train(model, [0], loss, torch.optim.SGD(model.parameters(), RATE), range(STEPS), CLIP)
    logits = model(texts(7, seed=1)["input_ids"]).logits
    for result in results:
        torch.testing.assert_close(result["weights"], model.state_dict())
        torch.testing.assert_close(result["logits"], logits)
        assert result["loss"] == pytest.approx(sum(losses).item() / STEPS, rel=1e-5)
    assert (tmp_path / f"output/checkpoint-2/rng_state_{size - 1}.pth").exists()


@pytest.mark.parametrize(
    ("launcher", "size"), [*STARTS, pytest.param("itself", 2, marks=pytest.mark.extended)]
)
def test_lightning_accumulates_clips_validates_and_saves(run, tmp_path, launcher, size):
    results = run(launcher, size, "with_lightning", str(size))

    def loss(model, step, rank):
        return (error(model, 2 * step, rank) + error(model, 2 * step + 1, rank)) / 2

    model = train(mlp(), range(size), loss, clip=1.0)
    validation = sum(error(model, 100, rank).item() for rank in range(size)) / size
    for result in results:
        assert_close(result["weights"], model.state_dict())
        assert result["loss"] == pytest.approx(validation)
    saved = torch.load(tmp_path / "checkpoints/best.ckpt")["state_dict"]
    assert_close(saved, model.state_dict(prefix="network."))
