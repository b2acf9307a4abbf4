"""What outlives any one job, and through which the layers above the core follow it."""

import os
from collections.abc import Callable
from typing import Any

from hvdlib._bootstrap.job import Job
from hvdlib._native import Session

# Hears "init", "submit", "wait" and "shutdown" just before each. See `harness_api.observe`.
observer: Callable[[str], None] | None = None

# The jobs that torch.distributed has started. They have no runtime, but share the timeline and
# must end with the main thread.
other_jobs: list[Job] = []
os.register_at_fork(after_in_child=other_jobs.clear)

# That of the active runtime.
own_job: Job | None = None


def sessions() -> list[Session]:
    return [job.session for job in (own_job, *other_jobs) if job is not None]


# Called after the active runtime or its process sets have changed, for code that cannot ask Python.
runtime_listeners: list[Callable[[], None]] = []

# Each hears of every rank or size that is read: how to read it again, and what it is now.
query_listeners: list[Callable[[Callable[[], Any], Any], None]] = []
