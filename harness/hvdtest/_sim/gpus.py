"""The `simulated_gpus` fixture: building the simulated CUDA driver, and controlling it."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtest._world import World

if TYPE_CHECKING:
    import pytest

FIXTURE = "simulated_gpus"
LIBRARY = "libcuda.so.1"
SOURCE = Path(__file__).with_name("libcuda.c")
_building = threading.Lock()
# The limits of libcuda.c.
_MOST_GPUS, _MOST_INSTANCES = 64, 7


class BuildError(Exception):
    """The simulated driver could not be compiled."""


@dataclass(frozen=True)
class Gpu:
    """One simulated GPU, for `SimulatedGpus.install`.

    Args:
        speed: Its relative speed. By default, CUDA numbers faster GPUs first.
        instances: How many MIG instances it is split into, up to 7. With 0 it is not split.
    """

    __module__ = "hvdtest"

    speed: int = 1
    instances: int = 0

    def __post_init__(self) -> None:
        _require("speed", self.speed, 0, 10**6)
        _require("instances", self.instances, 0, _MOST_INSTANCES)


class SimulatedGpus:
    """A rank's simulated CUDA driver. This is the type of the `simulated_gpus` fixture.

    There are no GPUs until you call `install`. They are numbered in PCI order, as by nvidia-smi.
    The driver, `libcuda.so.1`, lists devices and manages contexts. It has no memory, streams or
    kernels.

    A process cannot change its driver, so these tests run on their own processes, even under a
    launcher or on one rank. Those do not inherit `CUDA_VISIBLE_DEVICES` or `CUDA_DEVICE_ORDER`.
    The first `cuInit` reads both variables, by these rules:

    - `CUDA_DEVICE_ORDER` is `FASTEST_FIRST`, the default, or `PCI_BUS_ID`.
    - The visible devices are all indices, or all unique prefixes of `GPU-` or of `MIG-` UUIDs.
    - Spaces around an index are ignored. So are a UUID's case and dashes, and any text after it.
    - An invalid entry ends the list, and a repeated one makes `cuInit` fail.
    - A process that would see any MIG instance sees only the first one.
    """

    __module__ = "hvdtest"

    def __init__(self, world: World, log: Path, patch: pytest.MonkeyPatch) -> None:
        self._world, self._log, self._patch = world, log, patch
        self._driver = _load_driver()
        patch.setenv("HVDTEST_GPU_LOG", str(log))
        self.install(0)

    def __repr__(self) -> str:
        return FIXTURE

    def install(self, gpus: int | Sequence[Gpu], *, allowed: Iterable[int] | None = None) -> None:
        """Gives this rank's machine these GPUs, and resets the driver.

        Args:
            gpus: A number of identical GPUs, or a list of `Gpu`. The most is 64.
            allowed: The numbers of the only GPUs that this rank can open, as in a container or a
                Slurm control group. The default is all of them.
        """
        if not isinstance(gpus, Sequence):
            _require("the number of GPUs", gpus, 0, _MOST_GPUS)
            gpus = [Gpu()] * gpus
        if len(gpus) > _MOST_GPUS or not all(isinstance(gpu, Gpu) for gpu in gpus):
            raise ValueError(f"gpus must be a count or a list of up to {_MOST_GPUS} hvdtest.Gpu")
        numbers = list(range(len(gpus)) if allowed is None else allowed)
        for number in numbers:
            _require("an allowed GPU", number, 0, len(gpus) - 1)
        entries = []
        for number in sorted(set(numbers)):
            uuids = (self.uuid(number, part) for part in (None, *range(gpus[number].instances)))
            entries.append(f"{number} {gpus[number].speed} {' '.join(uuids)}")
        self._patch.setenv("CUDA_SIMULATED_GPUS", ";".join(entries))
        self._log.write_text("")
        self._driver.hvdtest_reset()

    @staticmethod
    def uuid(number: int, instance: int | None = None) -> str:
        """Returns the UUID of a GPU or of its MIG instance, for use in `CUDA_VISIBLE_DEVICES`."""
        digits = uuid.uuid5(uuid.NAMESPACE_OID, f"hvdtest {number} {instance}")
        return f"{'GPU' if instance is None else 'MIG'}-{digits}"

    @property
    def initialized(self) -> bool:
        """Whether this process has called `cuInit`, which freezes `CUDA_VISIBLE_DEVICES`."""
        return bool(self._driver.hvdtest_initialized())

    def touched(self) -> list[list[int | tuple[int, int]]]:
        """Returns, for each rank, the GPUs on which it or its children have created a context.

        Every rank must call it. A MIG instance appears as `(number, instance)`.
        """
        __tracebackhide__ = True
        pairs = {tuple(map(int, line.split())) for line in self._log.read_text().splitlines()}
        return self._world.gather([n if part < 0 else (n, part) for n, part in sorted(pairs)])


def _load_driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        driver.hvdtest_reset.restype = None
    except (OSError, AttributeError):
        raise RuntimeError(
            f"this process does not have the simulated driver. Name {FIXTURE} as an argument of "
            "the test or of a fixture, or in usefixtures; getfixturevalue() comes too late"
        ) from None
    return driver


def _require(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}, not an integer from {least} to {most}")


def driver_environment(folder: Path, given: Mapping[str, str | None]) -> dict[str, str | None]:
    """`given`, with the changes that hide the machine's own GPUs behind the simulated driver."""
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
        raise BuildError(f"{problem}: {error}") from None
    if done.returncode:
        raise BuildError(f"{problem}:\n{done.stderr}")
    (folder / "libcuda.so").symlink_to(LIBRARY)
