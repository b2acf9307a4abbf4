"""Start-up: find the peers, connect to them, agree on the settings and open a session."""

from __future__ import annotations

import hashlib
import os
import secrets
import socket
import sys
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from _hvdbase.descriptors import fill_standard_descriptors
from _hvdbase.ranks import name_ranks, who_gave_what
from hvdlib import _native
from hvdlib._bootstrap import host, identity
from hvdlib._bootstrap.connect import connect_hosts, connect_without_mpi
from hvdlib._bootstrap.job import Job, Transport
from hvdlib._bootstrap.membership_client import Assignment
from hvdlib._bootstrap.mesh import Mesh
from hvdlib._bootstrap.tcp import TcpNetwork, hung_up, watch_links
from hvdlib._cuda import nccl
from hvdlib._cuda.visible import uuids_for_peers
from hvdlib._errors import HorovodInternalError, MismatchError, PeerLostError, StallError
from hvdlib._net import addresses
from hvdlib._net.deadline import Deadline
from hvdlib._net.elastic_messages import ToWorker
from hvdlib._settings import Backend, CheckMode, Settings

if TYPE_CHECKING:
    from hvdlib._bootstrap.mpi import MpiJob

_ERRORS = {
    _native.FailureKind.MISMATCH: MismatchError,
    _native.FailureKind.PEER_LOST: PeerLostError,
    _native.FailureKind.STALL: StallError,
    _native.FailureKind.ABORTED: HorovodInternalError,
}


def is_communicator(value: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


def start(settings: Settings, comm: Any, agreed: dict[str, Any]) -> Job:
    """`agreed` names further values that must be equal on all ranks. The job has set 0 open."""
    fill_standard_descriptors()
    deadline = Deadline(settings.start_timeout)
    own_host = hashlib.sha256(ascii(settings.host_id or host.host_id()).encode()).hexdigest()[:32]
    with ExitStack() as resources:
        rank, mesh, mpi = _connect(settings, comm, own_host, deadline, resources)
        watch_links(mesh.links, settings.link_timeout_seconds)
        cores = os.sched_getaffinity(0)
        records = mesh.allgather(
            {
                "agreed": settings.by_variable(only_shared=True) | agreed,
                "host": own_host,
                "cores": sum(1 << core for core in cores),
                "gpus": uuids_for_peers() if mesh.size > 1 else [],
                "token": secrets.token_hex(16),
                "no nccl": settings.backend is Backend.NCCL and nccl.why_no_nccl(settings),
            }
        )
        _check_agreement([record["agreed"] for record in records])
        _check_nccl([record["no nccl"] for record in records])
        hosts = [record["host"] for record in records]
        transport = _choose_transport(settings, len(set(hosts)), mpi is not None)
        masks = [record["cores"] for record in records if record["host"] == own_host]
        cores_each = _usable_cores(masks) / len(masks)
        oversubscribed = cores_each < 1
        options = _native.Options(
            rank=rank,
            sockets=mesh.descriptors(),
            simd=settings.simd_level,
            fusion_threshold=settings.fusion_threshold,
            cache_capacity=settings.cache_capacity,
            compare_sites=settings.check is CheckMode.STRICT,
            stall_seconds=settings.stall_seconds,
            oversubscribed=oversubscribed,
            main_thread=threading.main_thread().ident or 0,
        )
        options.watch_exits(mesh.exit_descriptors())
        if settings.backend in (Backend.AUTO, Backend.NCCL):
            options.nccl_paths = nccl.nccl_paths(settings)
        if Transport.SHM in transport:
            local = [peer for peer, peer_host in enumerate(hosts) if peer_host == own_host]
            _share_memory(settings, oversubscribed, mesh, local, resources, options)
        if transport != Transport.SHM:
            options.poll_for_peers()
        if Transport.MPI in transport:
            from hvdlib._bootstrap.mpi import respect_thread_level

            respect_thread_level(options)
        everyone, tcp, sockets = list(range(mesh.size)), None, []
        if Transport.TCP in transport:
            everywhere = transport == Transport.TCP
            tcp = TcpNetwork.like(rank, mesh, settings.link_timeout_seconds, everywhere)
            sockets = _connect_everyone(tcp, mesh, deadline, resources)
        gpus = tuple(tuple(record["gpus"]) for record in records)
        session = _native.Session(options, _ERRORS)
        token = records[0]["token"]
        slots = comm.slots if isinstance(comm, Assignment) else ()
        timeout = settings.start_timeout
        job = Job(
            rank, hosts, transport, session, mpi, tcp, timeout, gpus, token, slots, cores_each
        )
        job.open_set(0, everyone, sockets)
        return job


def _connect_everyone(
    tcp: TcpNetwork, mesh: Mesh, deadline: Deadline, resources: ExitStack
) -> list[list[int]]:
    deadline.exited_ranks = lambda: hung_up(mesh.links)
    return tcp.connect(0, list(range(mesh.size)), mesh.allgather, deadline, resources)


def _connect(
    settings: Settings, comm: Any, own_host: str, deadline: Deadline, resources: ExitStack
) -> tuple[int, Mesh, MpiJob | None]:
    if isinstance(comm, Assignment):
        # A member may die when nothing connects it to this one yet. The launcher sees that.
        deadline.is_cancelled = lambda: comm.membership.has_received(ToWorker.BROKEN)
        own_rank, members = comm.members.index(comm.identity.rank), comm.members
        mesh = connect_without_mpi(comm.identity, members, own_host, settings, deadline, resources)
        return own_rank, mesh, None

    own = identity.own_identity()
    launched_by_mpi = own is None and identity.in_mpi_job()
    alone = own.size == 1 if own else not launched_by_mpi
    if not alone:
        identity.claim_identity()

    if is_communicator(comm) or launched_by_mpi or (alone and settings.backend is Backend.MPI):
        with identity.starting_mpi():
            from hvdlib._bootstrap.mpi import ensure_running, join_job

            ensure_running()
        mpi = join_job(comm, deadline)
        return mpi.rank, _connect_through(mpi, settings, own_host, deadline, resources), mpi

    own = own or identity.Identity()
    members = identity.chosen_ranks(comm, own.rank, own.size)
    mesh = connect_without_mpi(own, members, own_host, settings, deadline, resources)
    return members.index(own.rank), mesh, None


def _connect_through(
    mpi: MpiJob, settings: Settings, own_host: str, deadline: Deadline, resources: ExitStack
) -> Mesh:
    own = {"host": own_host, "name": socket.gethostname(), "secret": secrets.token_hex()}
    records = mpi.allgather(own, deadline)

    def find_address() -> addresses.ListenAddress:
        if settings.network_interfaces:
            return addresses.on_interface(settings.network_interfaces)
        one_machine = all(record["name"] == own["name"] for record in records)
        return addresses.LOOPBACK if one_machine else addresses.ListenAddress("", own["name"])

    mesh = Mesh(mpi.rank, mpi.size, records[0]["secret"].encode(), deadline, resources)
    hosts = [record["host"] for record in records]
    connect_hosts(
        mesh,
        hosts,
        own_host,
        find_address,
        lambda listen_address: mpi.allgather(listen_address, deadline),
    )
    return mesh


def _check_agreement(values: list[dict[str, Any]]) -> None:
    for name in values[0]:
        given = [repr(value.get(name)) for value in values]
        if len(set(given)) > 1:
            raise ValueError(
                f"init failed: {name} must be equal on all ranks{who_gave_what(given)}"
            )


def _check_nccl(problems: list[str | None]) -> None:
    if ranks := [rank for rank, problem in enumerate(problems) if problem]:
        raise ValueError(
            f"HVDLIB_BACKEND=nccl, but {name_ranks(ranks)} cannot load NCCL: {problems[ranks[0]]}. "
            "Install nvidia-nccl-cu12 or nvidia-nccl-cu13, or set HVDLIB_NCCL_LIBRARY"
        )


def _choose_transport(settings: Settings, hosts: int, has_mpi: bool) -> Transport:
    match settings.backend:
        case Backend.AUTO | Backend.NCCL:
            network = Transport.MPI if has_mpi else Transport.TCP
            return Transport.SHM if hosts == 1 else Transport.SHM | network
        case Backend.SHM if hosts > 1:
            raise ValueError(f"HVDLIB_BACKEND=shm needs one host, but the ranks are on {hosts}")
        case Backend.MPI if not has_mpi:
            raise ValueError("the mpi backend needs a job that was started by mpirun or srun")
    return Transport[settings.backend.name]


def _usable_cores(core_masks: list[int]) -> float:
    usable = 0
    for mask in core_masks:
        usable |= mask
    return min(usable.bit_count(), host.cpu_quota())


def _share_memory(
    settings: Settings,
    oversubscribed: bool,
    whole: Mesh,
    local: list[int],
    resources: ExitStack,
    options: _native.Options,
) -> None:
    mesh = whole.among(local)
    sizes = [host.chunk_bytes(oversubscribed), host.last_cache_bytes(), oversubscribed]
    chunk_bytes, cache_bytes, shares_cores = mesh.allgather(sizes)[0]
    own_arena = os.memfd_create("hvdlib")
    resources.callback(os.close, own_arena)
    arena = mesh.broadcast_descriptor(own_arena)
    pids, heaps = [0] * whole.size, [-1] * whole.size
    found = mesh.allgather_descriptors(_native.heap_descriptor())
    for rank, pid, heap in zip(local, mesh.pids(), found, strict=True):
        pids[rank], heaps[rank] = pid, heap
    options.use_shm(
        arena, pids, heaps, chunk_bytes, cache_bytes, shares_cores, settings.pull_threshold
    )
