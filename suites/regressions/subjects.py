"""Runs a reproduction on a real library, as a job of its own under mpirun.

A subject may hang or abort, and not every one can be initialised twice, so no process is reused.
"""

import functools
import importlib
import re
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

from jobs.inside_rank import PATIENCE, fetch, post
from jobs.job import FunctionJob
from regressions.reproduction import RIGHT, outcome_of, verdict_of

# Open MPI's ranks would otherwise open TCP ports too. Versions 4 and 5 both know the name vader.
_SHARED_MEMORY = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}


@dataclass(frozen=True)
class Subject:
    module: str
    tensor: tuple[str, str]  # the module and function that make its tensors
    patience: float  # seconds, from the end of the imports, after which a rank counts as hanging
    env: dict[str, str] = field(default_factory=dict)
    clues: str | None = None  # finds in the job's output why it hung or aborted


SUBJECTS = {
    "hvdlib": Subject("hvdlib", ("numpy", "array"), PATIENCE),
    "horovod": Subject(
        "horovod.torch",
        ("torch", "tensor"),
        15,
        # The second makes it print what a hanging job waits for.
        {"HOROVOD_DYNAMIC_PROCESS_SETS": "1", "HOROVOD_STALL_CHECK_TIME_SECONDS": "3"},
        r"(?m)(?<=^\d: \[).+(?=\]$)|called after MPI_FINALIZE",
    ),
}


def run_on_subject(case, subject, folder):
    """The verdict. What the job printed goes to stdout."""
    program = functools.partial(_run_rank, case, subject)
    variables = _SHARED_MEMORY | subject.env | case.env
    with FunctionJob(folder, program, case.size, "mpirun", **variables) as job:
        status = _wait(job, subject.patience)
        unfinished = "hang" if status is None else "the job aborted"
        verdict = verdict_of(job.posted(f"outcome {n}") or unfinished for n in range(case.size))
        if verdict == RIGHT and status != 0:
            verdict = "hang at exit" if status is None else f"exit status {status}"
        if verdict != RIGHT and subject.clues and (clues := re.findall(subject.clues, job.output)):
            verdict += f" ({', '.join(sorted(set(clues)))})"
        return verdict


def _run_rank(case, subject, number):
    if case.mpi4py_first:
        importlib.import_module("mpi4py.MPI")
    hvd = importlib.import_module(subject.module)
    module, function = subject.tensor
    tensor = getattr(importlib.import_module(module), function)
    post(f"imported {number}", True)
    rank = SimpleNamespace(number=number, tensor=tensor, post=post, fetch=fetch)
    post(f"outcome {number}", outcome_of(case.program, hvd, rank))
    # An exit is a shutdown, and would change what the ranks that are still running see.
    for peer in range(case.size):
        fetch(f"outcome {peer}")


def _wait(job, patience):
    """The launcher's exit status, or None if the job hangs."""
    end = time.monotonic() + PATIENCE
    while not all(job.posted(f"imported {number}") for number in range(job.size)):
        if job.process.poll() is not None or time.monotonic() > end:
            raise RuntimeError(f"the subject did not start:\n{job.output}")
        time.sleep(0.01)
    return job.process.returncode if job.has_ended_within(patience) else None
