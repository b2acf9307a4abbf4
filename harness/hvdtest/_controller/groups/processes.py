"""Starting the processes of a group, with an MPI launcher or without."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _hvdbase.launchers import OPEN_MPI_DEFAULTS, find_mpirun, find_program, without_identity
from _hvdbase.processes import kill_tree
from hvdtest._controller.connections import StartError, tail
from hvdtest._shared.case import Spec
from hvdtest._shared.channel import Endpoint
from hvdtest._shared.messages import Role

PARAMETERS_VARIABLE = "HVDTEST_PARAMETERS"
BOOT = (sys.executable, "-m", "hvdtest._boot")

_EXIT_TIMEOUT = 5.0


def find_launcher(setting: str) -> list[str] | None:
    """Return the command that takes `-n N PROGRAM`, or `None` for plain processes."""
    if setting == "none":
        return None
    if setting == "auto":
        found = find_mpirun()
        return [found] if found and importlib.util.find_spec("mpi4py") else None
    program, *arguments = shlex.split(setting)
    if not (found := find_program(program)):
        raise StartError(f"the launcher {program!r} was not found")
    return [found, *arguments]


def why_without_mpi(spec: Spec, setting: str, *, launched: bool) -> str:
    """The cause and the fix, for a group that turns out to have no MPI launcher."""
    if launched:
        return "this job's launcher does not start MPI. Use mpirun or hvdrun --mpi"
    if not spec.mpi:
        return "the test has mpi=False or a fault that removes a rank. Use world.gather instead"
    if setting != "auto":
        return f"--ranks-launcher={setting} does not start MPI"
    if not find_mpirun():
        return "no mpirun was found. Put your MPI's on the PATH, or run `pip install mpi4py mpich`"
    return "mpi4py is not installed. Run `pip install mpi4py`"


class Invocation:
    """How this pytest was started, noted before any test can change it."""

    def __init__(self, arguments: tuple[str, ...], folder: Path) -> None:
        self.arguments = arguments
        self.folder = folder
        self.env = without_identity(os.environ)
        self.path = list(sys.path)

    def environment(self, changes: Mapping[str, str | None], **parameters: Any) -> dict[str, str]:
        """The environment in which `BOOT` runs this same pytest again."""
        added = [entry for entry in (changes.get("PYTHONPATH") or "").split(os.pathsep) if entry]
        parameters |= {"arguments": self.arguments, "path": added + self.path}
        merged = {**self.env, **changes, PARAMETERS_VARIABLE: json.dumps(parameters)}
        return {name: value for name, value in merged.items() if value is not None}


class Processes:
    """The launcher of a group, or each of its ranks."""

    def __init__(
        self,
        invocation: Invocation,
        spec: Spec,
        launcher: list[str] | None,
        endpoint: Endpoint,
        *,
        quiet: bool,
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `end`
        self._started: list[subprocess.Popen[bytes]] = []
        env = invocation.environment(
            spec.env, role=Role.WORKER, endpoint=endpoint.encode(), size=spec.size
        )
        if spec.size == 1:
            commands = [([*BOOT], env)]
        elif launcher:
            commands = [([*launcher, "-n", str(spec.size), *BOOT], OPEN_MPI_DEFAULTS | env)]
        else:
            env |= {"HVDLIB_SIZE": str(spec.size), "HVDLIB_SECRET": secrets.token_hex(16)}
            commands = [([*BOOT], env | {"HVDLIB_RANK": str(rank)}) for rank in range(spec.size)]
        output = self._log if quiet else None
        try:
            for command, environment in commands:
                # A session of its own, so that Ctrl-C reaches the controller alone.
                process = subprocess.Popen(
                    command,
                    env=environment,
                    cwd=invocation.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                self._started.append(process)
        except OSError as error:
            self.end()
            raise StartError(f"could not start the ranks: {error}") from error

    def check(self) -> None:
        for process in self._started:
            if (status := process.poll()) is not None:
                assert isinstance(process.args, list)
                raise StartError(f"`{shlex.join(process.args)}` exited with status {status}")

    def log(self) -> str:
        """What the launcher printed, and the ranks outside pytest's capture."""
        return tail(self._log)

    def end(self) -> None:
        """Call once the group is closed, so that the supervisors are already leaving."""
        for process in self._started:
            if not _ends_soon(process):
                os.killpg(process.pid, signal.SIGTERM)
                if not _ends_soon(process):
                    kill_tree([process.pid])
                    _ends_soon(process)
        self._log.close()


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT)
    return process.returncode is not None
