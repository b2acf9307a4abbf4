"""A trace of all ranks' operations in one file, for Perfetto.

The file is Chrome's JSON array format, one event a line. Viewers accept it without the closing
bracket, so it is readable after a crash. The last rank to finish adds that bracket, and a marker
on the rank that arrived last at each operation. A process has one file for all its jobs.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from _hvdbase.descriptors import fill_standard_descriptors
from hvdlib._bootstrap.job import Job
from hvdlib._core import hooks
from hvdlib._core.objects import allgather_object
from hvdlib._core.runtime import current_runtime
from hvdlib._core.warnings import warn_caller

_NAME = "hvdlib: start_timeline"
_END = b'{"ph":"M","name":"trace_end","pid":0,"args":{}}]\n'
# Even closing one could block.
_stalled_files: list[BinaryIO] = []
_file: BinaryIO | None = None
_writers: dict[str, Job] = {}  # by token


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts recording all operations to a trace file for Perfetto. Every rank calls it.

    Recording ends at `stop_timeline` or `shutdown`. If a write fails, or the file falls 64 MiB
    behind, it ends with a message and the job goes on. `shutdown` waits at most 5 s for the file.

    Args:
        file_path: The file, which is overwritten. All ranks append to the path that rank 0 gives.
            On several hosts, it must be on a shared file system that appends atomically.
        mark_cycles: Has no effect. It is accepted for Horovod's sake.

    Raises:
        ValueError: A rank cannot open the file. All ranks get the error.
    """
    job = current_runtime().job
    stop_timeline()
    follow(job, file_path, gather, afresh=True)
    for other in hooks.other_jobs:
        _record(other)


def stop_timeline() -> None:
    """Stops recording this rank's operations. It does not wait for the other ranks."""
    current_runtime()
    for job in list(_writers.values()):
        leave(job)
    close_if_unused()


def gather(value: Any) -> list[Any]:
    return allgather_object(value, name=_NAME)


def follow(
    job: Job,
    file_path: str | os.PathLike[str],
    allgather: Callable[[Any], list[Any]],
    *,
    afresh: bool = False,
) -> None:
    """Adds a job to this process's timeline, which starts at `file_path` if there is none and that
    is not empty. Every rank of the job calls it. Unless `afresh`, a file in use is continued."""
    global _file
    if not file_path:
        return _record(job)
    fill_standard_descriptors()
    # After this exchange, no rank is still writing an earlier timeline.
    first, path = allgather([job.rank, os.path.abspath(os.path.expanduser(file_path))])[0]
    failure = None
    for is_turn in (job.rank == first, job.rank != first):
        try:
            if is_turn and _file is None:
                _file = _open_shared(path, job.rank, creates=job.rank == first, afresh=afresh)
        except (OSError, ValueError) as error:
            failure = f"rank {job.rank}: {error}"
        if problems := list(filter(None, allgather(failure))):
            if _file is not None and not _writers:
                _file.close()
                _file = None
            raise ValueError(f"cannot write the timeline, on {problems[0]}")
    return _record(job)


def _record(job: Job) -> None:
    if _file is not None:
        _writers[job.token] = job
        job.session.write_timeline_to(_file.fileno(), f"{job.token[:6]}:")


def _forget_in_child() -> None:
    global _file
    if _file is not None:
        _stalled_files.append(_file)
    _file = None
    _writers.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def leave(job: Job, *, keeps_file: bool = False) -> None:
    """The last job to leave closes the file, unless it keeps that for later ones."""
    global _file
    if _writers.pop(job.token, None) is None or (file := _file) is None:
        return
    if not job.session.write_timeline_to(-1, ""):
        if not _writers:
            _file = None
        _stalled_files.append(file)
        warn_caller("the timeline is incomplete: its file system does not respond")
    elif not keeps_file:
        close_if_unused()


def close_if_unused() -> None:
    global _file
    if _file is not None and not _writers:
        file, _file = _file, None
        _finish(file)


def _finish(file: BinaryIO) -> None:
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


def _open_shared(path: str, rank: int, *, creates: bool, afresh: bool) -> BinaryIO:
    flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if creates else 0)
    file = open(os.open(path, flags, 0o666), "r+b", buffering=0)  # noqa: SIM115
    try:
        if creates and (afresh or not _is_in_use(file)):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.truncate(0)
            file.write(b"[\n")
        with suppress(OSError):  # without locks the timeline stays unclosed, and still opens
            fcntl.flock(file, fcntl.LOCK_SH)
        title = {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        file.write(_line(title))
    except OSError:
        file.close()
        raise
    return file


def _is_in_use(file: BinaryIO) -> bool:
    """By a group of other ranks. If not, it stays locked."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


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
