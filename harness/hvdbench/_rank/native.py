"""The C files of this folder, compiled for this processor when they are needed."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from hvdbench._rank.library import Unsupported


def compile_and_load(name: str, **constants: object) -> ctypes.CDLL:
    """Uses the compiler that `CC` names, or else `cc`."""
    compiler = os.environ.get("CC", "").strip() or "cc"
    flags = ["-O3", "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    flags += ["-shared", "-fPIC", *(f"-D{key}={value}" for key, value in constants.items())]
    source = str(Path(__file__).with_name(name))
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "compiled.so")
        try:
            command = [*shlex.split(compiler), *flags, source, "-o", library]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                return ctypes.CDLL(library)
            reason = done.stderr.strip().partition("\n")[0] or f"status {done.returncode}"
        except (OSError, ValueError) as error:
            reason = str(error)
    raise Unsupported(f"needs a C compiler, and {compiler!r} failed: {reason}")
