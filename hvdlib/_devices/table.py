"""What `hvdlib info` says about GPUs."""

from __future__ import annotations

import os
import socket

from _hvdbase.ranks import name_ranks
from hvdlib._bootstrap import identity
from hvdlib._core.objects import allgather_object
from hvdlib._core.runtime import current_runtime
from hvdlib._cuda.visible import current_view
from hvdlib._devices.choice import choose
from hvdlib._errors import DeviceError

_HEADINGS = ("rank", "host", "CUDA_VISIBLE_DEVICES", "device", "GPU")


def is_launched() -> bool:
    return bool(identity.own_identity() or identity.launched_mpi_size() or identity.in_mpi_job())


def visible_gpus() -> dict[str, object]:
    try:
        view = current_view()
    except DeviceError as error:
        return {"unknown": str(error)}
    rows: dict[str, object] = {
        str(n): f"{gpu.uuid} ({gpu.name})" for n, gpu in enumerate(view.gpus)
    }
    return rows or {"none": view.why_none}


def rank_table() -> list[str]:
    """Collective. A line of headings, and one for each rank."""
    records = allgather_object(_own_record())
    rows = [_HEADINGS]
    for rank, (host, variable, device, text, uuid) in enumerate(records):
        sharers = [n for n, record in enumerate(records) if uuid == record[-1] and n != rank]
        note = f", shared with {name_ranks(sharers)}" if uuid and sharers else ""
        rows.append((str(rank), host, variable, device, text + note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _own_record() -> tuple[str, str, str, str, str | None]:
    runtime = current_runtime()
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    where = (
        runtime.settings.host_id or socket.gethostname(),
        "(not set)" if variable is None else repr(variable),
    )
    try:
        choice = choose(runtime.job)
    except DeviceError as error:
        return *where, "unknown", str(error), None
    if choice.index is None:
        return *where, "none", choice.view.why_none, None
    name = choice.view.gpus[choice.index].name
    return *where, str(choice.index), f"{choice.uuid} ({name})", choice.uuid
