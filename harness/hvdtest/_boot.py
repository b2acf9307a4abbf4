"""The main program of every process that the plugin starts, and the way into a launched job."""

from __future__ import annotations

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Any

from _hvdbase.launchers import Launcher
from hvdtest._controller.connections import Connections, StartError
from hvdtest._controller.groups.processes import BOOT, PARAMETERS_VARIABLE, Invocation
from hvdtest._integrations import coverage_data
from hvdtest._shared import rendezvous
from hvdtest._shared.channel import Endpoint, Listener, connect
from hvdtest._shared.messages import Exit, Role
from hvdtest._shared.rank_identity import ONLY_RANK, Identity, detect
from hvdtest._supervisor import supervisor
from hvdtest._worker import hvdlib_state
from hvdtest._worker.link import Link

if TYPE_CHECKING:
    import pytest

    from hvdtest._worker.session import Worker


def enter_launched_job(config: pytest.Config, identity: Identity) -> Worker:
    """Make this pytest a worker. Rank 0 also starts the controller, as a process of its own.

    The report then survives whatever happens to rank 0, including a hang with the GIL held.
    """
    endpoint = controller = None
    if identity.rank == 0:
        listener = rendezvous.listen(identity)
        endpoint = listener.endpoint
        with listener.socket:
            controller = _start_controller(config, identity, listener)
        controller.returncode = 0  # It is waited for by pid, so this handle must not warn.
    own, supervising = rendezvous.connect_to_controller(identity, endpoint)
    running = "mpi4py.MPI" in sys.modules or hvdlib_state.is_initialized()
    ends = supervisor.split(
        own,
        supervising,
        controller_pid=controller.pid if controller else None,
        keep_pid=running or threading.active_count() > 1,
    )
    link = Link(own, *ends)

    from hvdtest._worker.session import join

    worker = join(link, identity)
    worker.install(config)
    return worker


def _start_controller(
    config: pytest.Config, identity: Identity, listener: Listener
) -> subprocess.Popen[bytes]:
    invocation = Invocation(config.invocation_params.args, config.invocation_params.dir)
    env = invocation.environment(
        {},
        role=Role.CONTROLLER,
        endpoint=listener.endpoint.encode(),
        listener=listener.fileno(),
        identity=vars(identity) | {"launcher": identity.launcher.name},
        coverage=coverage_data.describe_command_line_run(),
    )
    # A session of its own keeps it out of the process group that the launcher kills. It shares
    # rank 0's input, which it reads only for a debugger.
    return subprocess.Popen(
        BOOT,
        env=env,
        cwd=invocation.folder,
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )


def _run_worker(parameters: dict[str, Any]) -> int:
    identity = ONLY_RANK if parameters["size"] == 1 else detect(os.environ)
    if identity is None:
        sys.exit("hvdtest: the launcher did not tell this process its rank")
    endpoint = Endpoint.decode(parameters["endpoint"])
    own, supervising = connect(endpoint, identity.rank, rendezvous.TIMEOUT)
    link = Link(own, *supervisor.split(own, supervising))

    import pytest

    from hvdtest._worker.session import join

    return pytest.main(parameters["arguments"], plugins=[join(link, identity).installer()])


class _Terminal(io.FileIO):
    """Output by way of the launcher. If that is killed, the JUnit file must still be written."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _run_controller(parameters: dict[str, Any]) -> int:
    fields = parameters["identity"]
    identity = Identity(**fields | {"launcher": Launcher[fields["launcher"]]})
    endpoint = Endpoint.decode(parameters["endpoint"])
    listener = Listener(socket.socket(fileno=parameters["listener"]), endpoint)
    connections = Connections(identity.size, one_host=identity.one_host)
    parent = os.getppid()

    def check_parent() -> None:
        if os.getppid() != parent:
            raise StartError("rank 0 ended before all ranks had connected")

    try:
        connections.accept_all(listener, rendezvous.TIMEOUT, check_parent)
    except StartError as error:
        sys.exit(f"hvdtest: {error}. Every process of the job must run pytest.")
    finally:
        rendezvous.remove_endpoint_file(identity)

    import pytest

    from hvdtest._controller.groups.worker_group import WorkerGroup
    from hvdtest._controller.rank_collection import RankCollection

    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(_Terminal(1, "w", closefd=False)),
        sys.stdout.encoding,
        sys.stdout.errors,
        line_buffering=True,
    )
    group = WorkerGroup(connections, None)
    master = "127.0.0.1" if identity.one_host else endpoint.address
    plugin = RankCollection(None, group, identity.launcher.command, master)
    with coverage_data.measured(parameters["coverage"]):
        status = int(pytest.main(parameters["arguments"], plugins=[plugin]))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    command = Exit(status, orderly=group.orderly or not group.configured)
    connections.send(range(connections.size), command)
    connections.send_to_supervisors(range(connections.size), command)
    return status


def main() -> int:
    parameters = json.loads(os.environ.pop(PARAMETERS_VARIABLE))
    sys.path[:] = parameters["path"]
    sys.argv[:] = ["pytest", *parameters["arguments"]]
    return (
        _run_worker(parameters)
        if parameters["role"] == Role.WORKER
        else _run_controller(parameters)
    )


if __name__ == "__main__":
    sys.exit(main())
