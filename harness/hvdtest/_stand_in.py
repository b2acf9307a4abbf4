"""Builds the stand-in CUDA driver, and says how a process comes to load it."""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path

from hvdtest._group import StartError

LIBRARY = "libcuda.so.1"
SOURCE = Path(__file__).with_name("_libcuda.c")
_building = threading.Lock()


def environment(folder: Path, given: Mapping[str, str | None]) -> dict[str, str | None]:
    """`given`, with the changes that hide the machine's own GPUs behind the stand-in."""
    with _building:
        if not (folder / LIBRARY).exists():
            _build(folder)
    search = given.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH"))
    return {
        "CUDA_VISIBLE_DEVICES": None,
        "CUDA_DEVICE_ORDER": None,
        **given,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), search])),
    }


def _build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{LIBRARY},-Bsymbolic"]
    command = [*compiler, *options, str(SOURCE), "-o", str(folder / LIBRARY)]
    problem = f"simulated_gpus needs a C compiler, cc or $CC, but `{shlex.join(command)}` failed"
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartError(f"{problem}: {error}") from None
    if done.returncode:
        raise StartError(f"{problem}:\n{done.stderr}")
    (folder / "libcuda.so").symlink_to(LIBRARY)
