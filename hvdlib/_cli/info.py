"""`hvdlib info`: versions, backends, GPUs and settings, and under a launcher each rank's GPU."""

from __future__ import annotations

import argparse
import os
import platform
import socket
import subprocess
import sys
import warnings
from importlib import metadata

from _hvdbase.ranks import name_ranks
from _hvdbase.syscalls import memfd_create
from hvdlib import _native, init, rank, shutdown
from hvdlib._bootstrap import host, identity
from hvdlib._core.objects import allgather_object
from hvdlib._core.runtime import current_runtime
from hvdlib._cuda import nccl
from hvdlib._cuda.visible import current_view
from hvdlib._devices.choice import choose
from hvdlib._errors import DeviceError
from hvdlib._settings import Settings, read_settings

# Loading an MPI can abort a process, so it is asked in another, and never initialised.
_ASK_MPI = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(" ".join(MPI.Get_library_version().strip("\\0").splitlines()[0].split(",")[0].split()))
"""
_TRY_CROSS_MEMORY_ATTACH = """
import ctypes, os, sys
libc = ctypes.CDLL(None, use_errno=True)
word = ctypes.c_long()
vector = (ctypes.c_size_t * 2)(ctypes.addressof(word), ctypes.sizeof(word))
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
if libc.process_vm_readv(os.getppid(), vector, one, vector, one, zero) < 0:
    sys.exit(os.strerror(ctypes.get_errno()))
"""


def _ask(program: str) -> tuple[bool, str]:
    """Whether the program succeeded, and its answer or the reason that it failed."""
    # `-c` would search the current folder for modules first, which this command does not.
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!a}\n{program}"]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=30)
    except subprocess.TimeoutExpired:
        return False, "no answer within 30 s"
    if done.returncode == 0:
        return True, done.stdout.strip()
    if done.returncode < 0:
        return False, f"the attempt was killed by signal {-done.returncode}"
    unindented = [line for line in done.stderr.splitlines() if not line.startswith((" ", "Trace"))]
    return False, unindented[0] if unindented else f"exit status {done.returncode}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _shm() -> str:
    try:
        os.close(memfd_create("hvdlib"))
    except OSError as error:
        return f"unavailable: memfd_create failed ({error.strerror})"
    return "available"


def _cross_memory_attach(settings: Settings) -> str:
    threshold = settings.pull_threshold
    if threshold == 0:
        return "off (HVDLIB_PULL_THRESHOLD=0)"
    allowed, reason = _ask(_TRY_CROSS_MEMORY_ATTACH)
    if allowed:
        return f"used from {threshold / 2**20:g} MiB"
    return f"unavailable: {reason}; large tensors are staged through shared memory instead"


def _mpi() -> str:
    loaded, answer = _ask(_ASK_MPI)
    return f"available: {answer}" if loaded else f"unavailable: {answer} (pip install mpi4py mpich)"


def _nccl_state(settings: Settings) -> str:
    reason = nccl.why_no_nccl(settings)
    return "available" if reason is None else f"unavailable: {reason}"


def _report(settings: Settings) -> dict[str, dict[str, object]]:
    packages = ("hvdlib", "numpy", "ml_dtypes", "mpi4py", "torch")
    return {
        "Versions": {"Python": platform.python_version()} | {p: _version(p) for p in packages},
        "Backends": {
            "shm": _shm(),
            "tcp": "available",
            "mpi": _mpi(),
            "nccl": _nccl_state(settings),
        },
        "This host": {
            "SIMD": f"{settings.simd_level} (usable: {', '.join(_native.simd_levels())})",
            "process_vm_readv": _cross_memory_attach(settings),
            "cores": f"{min(len(os.sched_getaffinity(0)), host.cpu_quota()):g}",
        },
        "Visible GPUs": _visible_gpus(),
        "Settings": {
            variable: {None: "auto", "": "(not set)"}.get(value, value)
            for variable, value in settings.by_variable().items()
        },
    }


def run(parser: argparse.ArgumentParser) -> int:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda text, *_, **__: print(f"hvdlib: {text}", file=sys.stderr)
            settings = read_settings(os.environ)
    except ValueError as error:
        parser.exit(2, f"hvdlib: {error}\n")
    try:
        own_rank, ranks = _list_ranks() if _is_launched() else (0, [])
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        _print_report(settings)  # it may show the cause
        parser.exit(1, f"hvdlib: cannot list the ranks: {error}\n")
    if own_rank == 0:
        _print_report(settings)
        if ranks:
            print("Ranks", *ranks, sep="\n  ")
    return 0


def _list_ranks() -> tuple[int, list[str]]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not a setting")  # said already
        os.environ["HVDLIB_TIMELINE"] = "off"  # it would overwrite that of a real run
        init()
    try:
        return rank(), _rank_table()
    finally:
        shutdown()


def _print_report(settings: Settings) -> None:
    for title, rows in _report(settings).items():
        print(title)
        width = max(map(len, rows))
        for name, value in rows.items():
            print(f"  {name:<{width}}  {value}")


_HEADINGS = ("rank", "host", "CUDA_VISIBLE_DEVICES", "device", "GPU")


def _is_launched() -> bool:
    return bool(identity.own_identity() or identity.launched_mpi_size() or identity.in_mpi_job())


def _visible_gpus() -> dict[str, object]:
    try:
        view = current_view()
    except DeviceError as error:
        return {"unknown": str(error)}
    rows: dict[str, object] = {
        str(n): f"{gpu.uuid} ({gpu.name})" for n, gpu in enumerate(view.gpus)
    }
    return rows or {"none": view.why_none}


def _rank_table() -> list[str]:
    """Collective. A line of headings, and one for each rank."""
    records = allgather_object(_own_record())
    rows = [_HEADINGS]
    for number, (host_name, variable, device, text, uuid) in enumerate(records):
        sharers = [n for n, record in enumerate(records) if uuid == record[-1] and n != number]
        note = f", shared with {name_ranks(sharers)}" if uuid and sharers else ""
        rows.append((str(number), host_name, variable, device, text + note))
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
