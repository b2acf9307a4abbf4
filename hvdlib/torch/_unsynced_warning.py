"""Warns when a job trains `torch.nn.SyncBatchNorm`, which without torch.distributed is plain batch
normalisation. Only that class is touched, so other models pay nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from hvdlib._core.process_set import Binding, binding_of, global_process_set
from hvdlib._core.warnings import warn_caller

_warned_in: Binding | None = None


def install() -> None:
    forward = nn.SyncBatchNorm.forward

    @functools.wraps(forward)
    def checked(self: nn.SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            _warn_once()
        return forward(self, *args, **kwargs)

    nn.SyncBatchNorm.forward = checked  # type: ignore[method-assign]


def _warn_once() -> None:
    global _warned_in
    job = binding_of(global_process_set)
    if job is None or job is _warned_in or len(job.ranks) < 2:
        return
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return
    _warned_in = job
    warn_caller(
        "torch.nn.SyncBatchNorm synchronises nothing, since torch.distributed is not initialised: "
        "each rank uses the statistics of its own batch. Convert the model with "
        "hvd.SyncBatchNorm.convert_sync_batchnorm(model).",
        RuntimeWarning,
    )


# torch.compile then calls it while tracing, and keeps one graph. This is what
# torch.compiler.assume_constant_result does, which would import the compiler.
vars(_warn_once)["_dynamo_marked_constant"] = True
