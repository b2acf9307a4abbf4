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

from hvdtest._controller.connections import Group, StartError
from hvdtest._controller.groups.processes import BOOT, ORDERS_VARIABLE, Origin
from hvdtest._integrations import coverage_data
from hvdtest._shared import rendezvous
from hvdtest._shared.channel import Invitation, Listener, connect
from hvdtest._shared.messages import Exit
from hvdtest._shared.rank_identity import Identity, detect
from hvdtest._supervisor import supervisor
from hvdtest._worker import hvdlib_state

if TYPE_CHECKING:
    import pytest

    from hvdtest._worker.session import Worker


def enter_launched_job(config: pytest.Config, identity: Identity) -> Worker:
    """Make this pytest a worker. Rank 0 also starts the controller, as a process of its own.

    The report then survives whatever happens to rank 0, including a hang with the GIL held.
    """
    invitation = controller = None
    if identity.rank == 0:
        listener = rendezvous.listen(identity)
        invitation = listener.invitation
        with listener.socket:
            controller = _start_controller(config, identity, listener)
        controller.returncode = 0  # The front waits for it by pid, so this handle must not warn.
    connections = rendezvous.meet(identity, invitation)
    running = "mpi4py.MPI" in sys.modules or hvdlib_state.is_initialized()
    link = supervisor.split(
        identity.rank,
        *connections,
        controller_pid=controller.pid if controller else None,
        keep_pid=running or threading.active_count() > 1,
    )

    from hvdtest._worker.session import join

    worker = join(link, identity)
    worker.install(config)
    return worker


def _start_controller(
    config: pytest.Config, identity: Identity, listener: Listener
) -> subprocess.Popen[bytes]:
    origin = Origin(config.invocation_params.args, config.invocation_params.dir)
    env = origin.environment(
        {},
        role="controller",
        invitation=listener.invitation.encode(),
        listener=listener.fileno(),
        identity=vars(identity),
        coverage=coverage_data.describe_command_line_run(),
    )
    # A session of its own keeps it out of the process group that the launcher kills.
    return subprocess.Popen(
        BOOT,
        env=env,
        cwd=origin.folder,
        stdin=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )


def _be_rank(orders: dict[str, Any]) -> int:
    identity = Identity(0, 1, "hvdrun", "", True) if orders["size"] == 1 else detect(os.environ)
    if identity is None:
        sys.exit("hvdtest: the launcher did not tell this process its rank")
    invitation = Invitation.decode(orders["invitation"])
    own, guardian = (connect(invitation, rendezvous.PATIENCE) for _ in range(2))
    link = supervisor.split(identity.rank, own, guardian)

    import pytest

    from hvdtest._worker.session import join

    return pytest.main(orders["arguments"], plugins=[join(link, identity).installer()])


class _Terminal(io.FileIO):
    """Output by way of the launcher. If that is killed, the JUnit file must still be written."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _be_controller(orders: dict[str, Any]) -> int:
    identity = Identity(**orders["identity"])
    invitation = Invitation.decode(orders["invitation"])
    listener = Listener(socket.socket(fileno=orders["listener"]), invitation)
    group = Group(identity.size, one_host=identity.one_host)
    parent = os.getppid()

    def check_parent() -> None:
        if os.getppid() != parent:
            raise StartError("rank 0 ended before the job had assembled")

    try:
        group.admit(listener, rendezvous.PATIENCE, check_parent)
    except StartError as error:
        sys.exit(f"hvdtest: {error}. Every process of the job must run pytest.")
    finally:
        rendezvous.withdraw(identity)

    import pytest

    from hvdtest._controller.groups.worker_group import Crew
    from hvdtest._controller.rank_collection import Remote

    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(_Terminal(1, "w", closefd=False)),
        sys.stdout.encoding,
        sys.stdout.errors,
        line_buffering=True,
    )
    crew = Crew(group, None)
    master = "127.0.0.1" if identity.one_host else invitation.address
    plugin = Remote(None, crew, identity.launcher, master)
    with coverage_data.measured(orders["coverage"]):
        status = int(pytest.main(orders["arguments"], plugins=[plugin]))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    order = Exit(status, orderly=crew.orderly or not crew.welcomed)
    group.tell(range(group.size), order)
    group.tell_guardians(range(group.size), order)
    return status


def main() -> int:
    orders = json.loads(os.environ.pop(ORDERS_VARIABLE))
    sys.path[:] = orders["path"]
    sys.argv[:] = ["pytest", *orders["arguments"]]
    return _be_rank(orders) if orders["role"] == "rank" else _be_controller(orders)


if __name__ == "__main__":
    sys.exit(main())
