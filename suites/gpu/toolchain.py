"""Compiles against NVIDIA's headers, which ci/setup puts into .venv/cuda."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from hvdtest._sim.gpus import SOURCE as STAND_IN

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WHEELS = ROOT / ".venv/cuda/nvidia"
# Takes the place of a CUDA_VISIBLE_DEVICES that is meant for the machine's real GPUs.
ALL_VISIBLE = "0,1,2,3,4,5,6,7"


def headers():
    folders = sorted(WHEELS.glob("*/include"))
    if not folders:
        pytest.skip("NVIDIA's headers are missing; run ci/setup")
    return folders


def compile_(*arguments, include):
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-Wall", "-Werror"]
    command += [f"-isystem{folder}" for folder in include]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


def _as_unit(source, folder, options):
    """The C++ compiler takes a C source as an object file."""
    if source.suffix != ".c":
        return source
    unit = folder / f"{source.stem}.o"
    macros = [option for option in map(str, options) if option.startswith("-D")]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-c", "-O1", "-fPIC", *macros, source, "-o", unit], check=True)
    return unit


def build(name, sources, *options, include=None):
    """A shared library in build/, made again only when its sources or their headers change."""
    include = headers() if include is None else include
    inputs = [*sources, *sorted((HERE / "simulator").glob("*.h"))]
    digest = hashlib.sha256(
        b"".join(path.read_bytes() for path in inputs) + ascii(options).encode()
    )
    library = ROOT / "build/simulated-gpu" / digest.hexdigest()[:16] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_name("draft")
            flags = ["-O1", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}", "-o", draft]
            units = [_as_unit(path, library.parent, options) for path in sources]
            done = compile_(*flags, *units, *options, include=include)
            assert done.returncode == 0, done.stderr
            draft.rename(library)
    return library


def simulated_gpus(count):
    """A value for CUDA_SIMULATED_GPUS."""
    return ";".join(f"{n} 1 GPU-6f1c000{n}-1111-2222-3333-444455556666" for n in range(count))


def _sources(*names):
    return [HERE / f"simulator/{name}.cc" for name in names]


def simulated_libraries():
    """The driver, which has eight GPUs unless it is told otherwise, and NCCL."""
    sources = [STAND_IN, *_sources("driver", "memory", "streams")]
    options = [f'-DDEFAULT_GPUS="{simulated_gpus(8)}"', "-Wl,-Bsymbolic"]
    driver = build("libcuda.so.1", sources, *options)
    return driver, build(
        "libnccl.so.2", _sources("nccl", "nccl_kernels", "nccl_order", "nccl_timing"), driver
    )


def simulated_torch_device():
    if find_spec("torch") is None:
        pytest.skip("torch is not installed")
    torch = Path(find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists():
        pytest.skip("only a CPU build of torch can be given a simulated GPU")
    linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    options = ["-O0", f"-DTORCH={version('torch')}", simulated_libraries()[0], *linking]
    sources = _sources("torch_device", "torch_operators", "torch_timing")
    return build("torch_device.so", sources, *options, include=[torch / "include", *headers()])
