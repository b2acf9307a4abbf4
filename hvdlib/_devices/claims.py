"""Finds the ranks that have pinned a GPU, without waiting for any of them.

A *claim* is a notice (see `_net.notices`) made of the job, the GPU and the rank. A rank claims
before it looks for the claims of others, so of two ranks that pin one GPU at least one sees the
other. The kernel drops the claims of a rank that dies.
"""

from __future__ import annotations

from hvdlib._core.runtime import Runtime
from hvdlib._net import notices


def claim(runtime: Runtime, uuid: str) -> list[int]:
    """Replaces this rank's claim. Returns the other ranks of its host that hold one on `uuid`."""
    job = runtime.job

    def address(rank: int) -> str:
        return notices.address(job.token, f"rank {rank} has {uuid}")

    own_host = job.hosts[job.rank]
    peers = [rank for rank, host in enumerate(job.hosts) if host == own_host and rank != job.rank]
    if peers and not notices.is_held(address(job.rank)):
        runtime.gpu_claim.close()
        runtime.gpu_claim.enter_context(notices.hold(address(job.rank)))
    return [peer for peer in peers if notices.is_held(address(peer))]
