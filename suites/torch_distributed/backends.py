"""The backend under test. With TEST_BACKEND=gloo, a failure is the test's own or torch's."""

import os
from contextlib import contextmanager

import torch.distributed as dist

import hvdlib.torch  # noqa: F401

BACKEND = os.environ.get("TEST_BACKEND", "hvdlib")
# For groups that only their members make. Newer versions count every attempt instead.
REUSES_GROUP_NAMES = "pg_names" in dist.distributed_c10d._hash_ranks_to_str.__code__.co_names


@contextmanager
def process_group(backend):
    dist.init_process_group(backend)
    try:
        assert dist.get_backend() == backend
        yield
        if backend == "gloo":
            # This waits for its threads to drop their callbacks. One that dropped the last
            # reference to the group would join itself, and abort the process.
            dist.barrier()
    finally:
        dist.destroy_process_group()


def on_each_backend(world, script):
    """What `script()` returns on the backend under test, and on Gloo."""
    results = []
    for backend in (BACKEND, "gloo"):
        with process_group(backend):
            results.append(script())
            world.barrier()
    return results
