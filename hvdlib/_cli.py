"""The `hvdlib` command."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from hvdlib import _native, init, rank, shutdown
from hvdlib._bootstrap import host
from hvdlib._cuda import nccl
from hvdlib._devices import table
from hvdlib._savedmodel import command as strip_command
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
        os.close(os.memfd_create("hvdlib"))
    except OSError as error:
        return f"unavailable: memfd_create failed ({error.strerror})"
    return "available"


def _cross_memory_attach(settings: Settings) -> str:
    threshold = host.pull_threshold(settings.pull_threshold)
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
        "Visible GPUs": table.visible_gpus(),
        "Settings": {
            variable: {None: "auto", "": "(not set)"}.get(value, value)
            for variable, value in settings.by_variable().items()
        },
    }


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hvdlib")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "info", help="show versions, backends, GPUs and settings; under a launcher, each rank's GPU"
    )
    strip = commands.add_parser(
        "strip",
        help="copy a SavedModel so that it loads without hvdlib or Horovod",
        description="Copies a SavedModel, replacing each collective op of hvdlib or Horovod by "
        "what it computes in a single process. Refuses if that would change what a serving "
        "signature computes.",
        epilog="Exit status: 1 if it refuses or --check finds collective ops, 2 for other errors.",
    )
    strip.add_argument("source", metavar="SRC", help="the SavedModel, which is never changed")
    strip.add_argument("destination", metavar="DST", nargs="?", help="a new or empty folder")
    strip.add_argument("--check", action="store_true", help="only list the collective ops")
    options = parser.parse_args(arguments)
    if options.command == "info":
        return _info(parser)
    if options.destination is None and not options.check:
        strip.error("give DST, or --check to list the collective ops only")
    return strip_command.run(options.source, None if options.check else options.destination)


def _info(parser: argparse.ArgumentParser) -> int:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda text, *_, **__: print(f"hvdlib: {text}", file=sys.stderr)
            settings = read_settings(os.environ)
    except ValueError as error:
        parser.exit(2, f"hvdlib: {error}\n")
    try:
        own_rank, ranks = _list_ranks() if table.is_launched() else (0, [])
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
        return rank(), table.rank_table()
    finally:
        shutdown()


def _print_report(settings: Settings) -> None:
    for title, rows in _report(settings).items():
        print(title)
        width = max(map(len, rows))
        for name, value in rows.items():
            print(f"  {name:<{width}}  {value}")
