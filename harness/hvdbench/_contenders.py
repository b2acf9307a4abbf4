"""Who takes part, and how the ranks of each are started."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

_PROBE_SECONDS = 60
_PROBE = """
import json, mpi4py, numpy
mpi4py.rc.initialize = False
from mpi4py import MPI
print(json.dumps(MPI.get_vendor()))
"""


@dataclass(frozen=True)
class Mpi:
    """A Python interpreter with mpi4py, and the launcher of the MPI that it loads."""

    python: str
    vendor: str
    version: str = ""
    mpirun: str = ""
    missing: str | None = None


@dataclass(frozen=True)
class Contender:
    """hvdlib on a backend, or else a peer. Without an MPI, hvdrun starts the ranks."""

    name: str
    backend: str | None
    mpi: Mpi | None = None

    @property
    def is_peer(self) -> bool:
        return self.backend is None

    @property
    def missing(self) -> str | None:
        return self.mpi.missing if self.mpi else None


@dataclass(frozen=True)
class Launch:
    """The command that starts a Python script on every rank, and the settings it needs."""

    command: list[str]
    defaults: Mapping[str, str] = field(default_factory=dict)


def child_environment() -> dict[str, str]:
    """This process's environment, less its place in an enclosing hvdrun job."""
    places = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    identity = {f"{prefix}_{place}" for prefix in ("HVDLIB", "HOROVOD") for place in places}
    identity |= {"HVDLIB_SECRET", "HVDLIB_OWNER"}
    environment = {name: value for name, value in os.environ.items() if name not in identity}
    # NumPy's idle BLAS threads spin for a while after they start.
    return environment | {"OPENBLAS_NUM_THREADS": "1"}


def find_mpi(location: str) -> Mpi:
    """Examine a virtual environment, or its interpreter, without initialising MPI."""
    # Not resolved: following the interpreter's link would leave the environment.
    path = Path(os.path.abspath(os.path.expanduser(location.strip())))
    candidates = [path / "bin" / "python", path / "python", path]
    python = next((str(each) for each in candidates if each.is_file()), str(path))
    unknown = Mpi(python, "MPI" if python == sys.executable else path.name)
    if not os.path.isfile(python):
        return replace(unknown, missing=f"no Python environment at {path}")
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return replace(unknown, missing=f"cannot run {python}: {type(error).__name__}")
    try:
        vendor, numbers = json.loads(probe.stdout.splitlines()[-1])
    except (IndexError, TypeError, ValueError):
        errors = [line for line in probe.stderr.splitlines() if "Error: " in line]
        reason = errors[-1].partition("Error: ")[2] if errors else "cannot load mpi4py"
        return replace(unknown, missing=f"{reason} ({python})")
    search = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
    mpirun = shutil.which("mpirun", path=search) or shutil.which("mpiexec", path=search)
    missing = None if mpirun else f"no mpirun beside {python} or on PATH"
    return Mpi(python, vendor, ".".join(map(str, numbers)), os.path.abspath(mpirun or ""), missing)


def line_up(backends: Sequence[str], own: Mpi | None, peers: Sequence[Mpi]) -> list[Contender]:
    """The contenders in the order of the table, each under a name of its own."""
    contenders = [
        Contender(f"hvdlib {backend}", backend, own if backend == "mpi" else None)
        for backend in backends
    ]
    distinct = list({mpi.python: mpi for mpi in peers}.values())
    for index, mpi in enumerate(distinct):
        earlier = sum(other.vendor == mpi.vendor for other in distinct[:index])
        suffix = f" #{earlier + 1}" if earlier else ""
        contenders.append(Contender(f"mpi4py {mpi.vendor}{suffix}", None, mpi))
    return contenders


def launch(mpi: Mpi | None, ranks: int) -> Launch:
    """No launcher binds: the ranks do that themselves, in the same way for every contender."""
    if mpi is None:
        return Launch([sys.executable, "-m", "hvdlib._launcher", "-np", str(ranks), sys.executable])
    flags, defaults = [], {"I_MPI_PIN": "off"}
    if mpi.vendor == "Open MPI":
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        # Open MPI judges this from the host's cores, of which this process may have only some.
        crowded = ranks > len(os.sched_getaffinity(0))
        defaults = {"OMPI_MCA_mpi_yield_when_idle": str(int(crowded))}
    return Launch([mpi.mpirun, *flags, "-np", str(ranks), mpi.python], defaults)


def separate_cores(ranks: int) -> list[int]:
    """One CPU for each rank, each on a core of its own while cores last; none if CPUs are few."""
    first_threads: dict[str, int] = {}
    cpus = sorted(os.sched_getaffinity(0))
    for cpu in cpus:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first_threads.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    ordered = list(dict.fromkeys([*first_threads.values(), *cpus]))
    return ordered[:ranks] if ranks <= len(ordered) else []
