"""A trace of all ranks' operations in one file, for Perfetto.

The file is Chrome's JSON array format, one event a line. Viewers accept it without the closing
bracket, so it is readable after a crash. The last rank to finish adds that bracket, and a marker
on the rank that arrived last at each operation.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from _hvdbase.descriptors import fill_standard_descriptors
from hvdlib._core.objects import allgather_object
from hvdlib._core.runtime import Runtime, current_runtime
from hvdlib._core.warnings import warn_caller

_NAME = "hvdlib: start_timeline"
_END = b'{"ph":"M","name":"trace_end","pid":0,"args":{}}]\n'
# Even closing one could block.
_stalled_files: list[BinaryIO] = []


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Records operations until `stop_timeline` or `shutdown`. Every rank calls it.

    All ranks write to rank 0's `file_path`. `mark_cycles` has no effect: there are no cycles.
    """
    runtime = current_runtime()
    stop_timeline()
    fill_standard_descriptors()
    rank = runtime.job.rank
    # After this exchange, no rank is still writing an earlier timeline.
    path = allgather_object(os.path.abspath(os.path.expanduser(file_path)), name=_NAME)[0]
    failures = []
    try:
        if rank == 0:
            with open(path, "wb") as created:
                created.write(b"[\n")
    except (OSError, ValueError) as error:
        failures.append(f"rank 0: {error}")
    allgather_object(None, name=_NAME)
    try:
        runtime.timeline = _open_shared(path, rank)
    except (OSError, ValueError) as error:
        failures.append(f"rank {rank}: {error}")
    if problems := [found[0] for found in allgather_object(failures, name=_NAME) if found]:
        if runtime.timeline is not None:
            runtime.timeline.close()
            runtime.timeline = None
        raise ValueError(f"cannot write the timeline, on {problems[0]}")
    assert runtime.timeline is not None
    runtime.job.session.write_timeline_to(runtime.timeline.fileno())


def stop_timeline() -> None:
    """Ends this rank's part of the timeline. It does not wait for the others."""
    close(current_runtime())


def close(runtime: Runtime) -> None:
    file, runtime.timeline = runtime.timeline, None
    if file is None:
        return
    if not runtime.job.session.write_timeline_to(-1):
        _stalled_files.append(file)
        warn_caller("the timeline is incomplete: its file system does not respond")
        return
    fill_standard_descriptors()
    # Each writer holds a shared lock, so only the last can get an exclusive one.
    with file, suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return
        with open(os.dup(file.fileno()), "rb") as reader:
            reader.seek(-len(_END), os.SEEK_END)
            if reader.read() == _END:
                return
            reader.seek(0)
            markers = b"".join(map(_line, _late_arrivals(reader)))
        file.write(markers + _END)
        fcntl.flock(file, fcntl.LOCK_UN)


def _open_shared(path: str, rank: int) -> BinaryIO:
    file = open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0)  # noqa: SIM115
    with suppress(OSError):  # without locks the timeline stays unclosed, and still opens
        fcntl.flock(file, fcntl.LOCK_SH)
    title = {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    try:
        file.write(_line(title))
    except OSError:
        file.close()
        raise
    return file


def _line(event: dict[str, Any]) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b",\n"


def _late_arrivals(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    submitted: dict[tuple[int, str], tuple[int, str]] = {}
    arrivals: dict[str, list[tuple[int, int, str]]] = {}
    for line in lines:
        if not line.startswith(b'{"ph":"b"'):
            continue
        try:
            event = json.loads(line.rstrip(b",\n"))
        except ValueError:  # cut short by a full disk
            continue
        operation = (event["pid"], event["id2"]["local"])
        if "site" in event["args"]:
            submitted[operation] = (event["ts"], event["name"])
        elif "match" in event["args"] and operation in submitted:
            when, name = submitted.pop(operation)
            arrivals.setdefault(event["args"]["match"], []).append((when, event["pid"], name))
    for ranks in arrivals.values():
        if len(ranks) > 1:
            when, rank, name = max(ranks)
            details = {"operation": name, "rank": rank, "late_by_us": when - min(ranks)[0]}
            yield {
                "ph": "i",
                "name": "ARRIVED_LAST",
                "pid": rank,
                "tid": rank,
                "ts": when,
                "args": details,
            }
