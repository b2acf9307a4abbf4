"""The jobs behind torch's groups. A group is a process set of a job that has all its members, so
that waits in different groups are diagnosed together. Only without one does it start its own."""

from __future__ import annotations

import atexit
import dataclasses
import os
import secrets
import socket
import sys
from contextlib import ExitStack
from typing import Any

from _hvdbase.descriptors import fill_standard_descriptors
from _hvdbase.ranks import name_ranks
from hvdlib._bootstrap.connect import address_by_name, connect_hosts
from hvdlib._bootstrap.job import Job
from hvdlib._bootstrap.mesh import Mesh
from hvdlib._bootstrap.start import open_job, own_host_id
from hvdlib._bootstrap.store import StoreExchange
from hvdlib._core import hooks, timeline
from hvdlib._core.call_stacks import description
from hvdlib._core.exit import main_thread
from hvdlib._core.handles import abandon
from hvdlib._core.runtime import active_runtime
from hvdlib._errors import describe
from hvdlib._net import addresses
from hvdlib._net.deadline import Deadline
from hvdlib._settings import Backend, Settings, read_settings
from hvdlib.torch._distributed import errors
from hvdlib.torch._distributed.completer import Completer


class SharedJob:
    """It ends with the last of this rank's groups."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.completer = Completer(job)
        self.keys: set[int] = set()
        self.has_default_group = False

    def leave_set(self, key: int, how: str) -> None:
        if key not in self.keys or self.job.session.inherited():
            return
        self.keys.remove(key)
        try:
            self.job.session.leave_set(key, how)
            self.completer.catch_up()
            abandon([handle for handle, on in self.job.session.handles().items() if on == key])
        finally:
            if not self.keys:
                self.end(how)

    def end(self, how: str, is_orderly: bool = False) -> None:
        if _jobs.pop(self.job.token, None) is None:
            return
        hooks.other_jobs.remove(self.job)
        try:
            self.job.leave(how, is_orderly)
        finally:
            self.completer.stop()
            timeline.leave(self.job, keeps_file=not self.has_default_group)
            abandon(self.job.session.handles())


_jobs: dict[str, SharedJob] = {}  # by token, oldest first
os.register_at_fork(after_in_child=_jobs.clear)


class GroupDeadline(Deadline):
    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self._limit = seconds

    def missed(self, awaited: Any) -> errors.PeerLostError:
        ranks = list(awaited)
        return errors.PeerLostError(
            f"Timed out: {name_ranks(ranks)} did not join the process group within its timeout "
            f"of {self._limit:g} s",
            ranks,
        )


def add_set(
    exchange: StoreExchange, ranks: list[int], rank: int, server: str, deadline: Deadline
) -> tuple[SharedJob, int]:
    """All of `ranks` call this. Returns the job and the set's key. `server` is the store's host."""
    fill_standard_descriptors()
    settings = read_settings(os.environ)
    if settings.backend is Backend.MPI:  # which is for the program's `hvd.init`
        settings = dataclasses.replace(settings, backend=Backend.AUTO)
    running = [shared.job for shared in _jobs.values() if not shared.job.session.has_ended()]
    # A rank may leave a later job by destroying a group, but the default group's only for good.
    for job in [job for job in running if _jobs[job.token].has_default_group]:
        deadline.exited_ranks = lambda job=job: sorted({*job.session.exited_ranks()} & {*ranks})  # type: ignore[misc]
    own = {
        "jobs": [job.token for job in running if job.rank == rank],
        "host": own_host_id(settings),
        "name": socket.gethostname(),
        "server": server,
        "secret": secrets.token_hex(32),
    }
    records = exchange.allgather(own)
    for token in records[0]["jobs"]:
        if all(token in record["jobs"] for record in records):
            shared = _jobs[token]
            key = shared.job.add_set_alone(ranks, exchange.by_rank)
            shared.keys.add(key)
            return shared, key

    if active_runtime() is None:
        description.use(settings.check)
        main_thread.watch()
    with ExitStack() as resources:
        # The store never sees the user's part of the secret.
        secret = ascii((records[0]["secret"], os.environ.get("HVDLIB_SECRET", "").strip())).encode()
        mesh = Mesh(ranks.index(rank), len(ranks), secret, deadline, resources, ranks)
        connect_hosts(
            mesh,
            [record["host"] for record in records],
            own_host_id(settings),
            lambda: _listen_address(settings, server, records),
            exchange.allgather,
        )
        job = open_job(
            settings, mesh, resources, agreed={}, errors=errors.BY_FAILURE, in_order=True
        )
    shared = _jobs[job.token] = SharedJob(job)
    shared.keys.add(0)
    hooks.other_jobs.append(job)
    atexit.unregister(_end_after_error)
    atexit.register(_end_after_error)
    try:
        timeline.follow(job, settings.timeline, exchange.allgather)
    except BaseException as error:
        shared.end(f"failed to start with {describe(error)}")
        raise
    return shared, 0


def _listen_address(settings: Settings, server: str, records: list[Any]) -> addresses.ListenAddress:
    if addresses.is_loopback(server):  # On the store's own host. The others call it something else.
        given = (record["server"] for record in records)
        server = next((name for name in given if name and not addresses.is_loopback(name)), server)
    names = [record["name"] for record in records]
    interfaces = settings.network_interfaces or os.environ.get("GLOO_SOCKET_IFNAME", "")
    return addresses.facing(server, interfaces) if server else address_by_name(names, interfaces)


def _end_after_error() -> None:
    """The peers need not wait for the exit handlers of whatever has been loaded so far."""
    if hasattr(sys, "last_value"):
        end_all()


def end_all() -> None:
    error = getattr(sys, "last_value", None)
    with ExitStack() as remaining:
        remaining.callback(timeline.close_if_unused)
        for shared in _jobs.values():
            how = "exited" if error is None else f"raised {describe(error)}"
            remaining.callback(shared.end, how, error is None)
