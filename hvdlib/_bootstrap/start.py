"""Start-up: find the peers, connect to them, agree on the settings and open a session."""

from __future__ import annotations

import functools
import hashlib
import operator
import os
import secrets
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from _hvdbase.descriptors import fill_standard_descriptors
from _hvdbase.ranks import name_ranks, who_gave_what
from _hvdbase.syscalls import memfd_create
from hvdlib import _native
from hvdlib._bootstrap import host, identity
from hvdlib._bootstrap.connect import address_by_name, connect_hosts, connect_without_mpi
from hvdlib._bootstrap.job import Job, Transport
from hvdlib._bootstrap.membership_client import Assignment
from hvdlib._bootstrap.mesh import Mesh
from hvdlib._bootstrap.tcp import allow_connections, watch_links
from hvdlib._cuda import nccl
from hvdlib._cuda.visible import uuids_for_peers
from hvdlib._errors import HorovodInternalError, MismatchError, PeerLostError, StallError
from hvdlib._net.addresses import interface_variables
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
    with ExitStack() as resources:
        mesh, mpi = _connect(settings, comm, own_host_id(settings), deadline, resources)
        slots = comm.slots if isinstance(comm, Assignment) else ()
        return open_job(settings, mesh, resources, agreed=agreed, mpi=mpi, slots=slots)


def own_host_id(settings: Settings) -> str:
    return hashlib.sha256(ascii(settings.host_id or host.host_id()).encode()).hexdigest()[:32]


def open_job(
    settings: Settings,
    mesh: Mesh,
    resources: ExitStack,
    *,
    agreed: dict[str, Any],
    mpi: MpiJob | None = None,
    slots: tuple[int, ...] = (),
    errors: Mapping[_native.FailureKind, type[Exception]] = _ERRORS,
    in_order: bool = False,
) -> Job:
    """Of the mesh's members, which form set 0. `errors` and `in_order` are the session's."""
    watch_links(mesh, settings.link_timeout_seconds)
    own_record = {
        "agreed": settings.by_variable(only_shared=True) | agreed,
        "gpus": uuids_for_peers() if mesh.size > 1 else [],
        "token": mesh.is_first and secrets.token_hex(16),
        "no nccl": settings.backend is Backend.NCCL and nccl.why_no_nccl(settings),
    }
    records = mesh.allgather(own_record)
    if any(record["agreed"] != records[0]["agreed"] for record in records):
        _refuse_disagreement(
            {rank: each["agreed"] for rank, each in zip(mesh.ranks_in_job, records, strict=True)}
        )
    _check_nccl(mesh.by_rank_in_job([record["no nccl"] for record in records], None))
    hosts, token, local = mesh.neighbours.hosts, records[0]["token"], mesh.on_this_host()
    transport = _choose_transport(settings, hosts, mpi is not None)
    own_mask = sum(1 << core for core in os.sched_getaffinity(0))
    masks = local.allgather(own_mask)
    cores_each = min(_count_cores(masks), host.cpu_quota()) / len(masks)
    is_crowded = hosts > 1 and _is_machine_crowded(mesh, own_mask)
    options = _options(settings, mesh, oversubscribed=cores_each < 1 or is_crowded)
    options.in_order = in_order
    if hosts > 1 or (Transport.TCP in transport and mesh.size > 1):
        allow_connections(
            options,
            mesh,
            token,
            settings.link_timeout_seconds,
            resources,
            for_data=Transport.TCP in transport,
            local_sockets=transport == Transport.SHM | Transport.TCP,
        )
    if Transport.SHM in transport:
        _share_memory(
            settings, cores_each < 1, local, max(mesh.ranks_in_job) + 1, resources, options
        )
    if transport != Transport.SHM:
        options.poll_for_peers()
    if Transport.MPI in transport:
        from hvdlib._bootstrap.mpi import respect_thread_level

        respect_thread_level(options)
    job = Job(
        rank=mesh.own_rank_in_job,
        hosts=mesh.by_rank_in_job([sys.intern(str(n)) for n in mesh.neighbours.host_of], ""),
        transport=transport,
        session=_native.Session(options, errors),
        mpi=mpi,
        gpus=tuple(mesh.by_rank_in_job([tuple(record["gpus"]) for record in records], ())),
        secret=mesh.secret,
        token=token,
        slots=slots,
        cores_each=cores_each,
    )
    job.add_set(0, mesh.ranks_in_job)
    return job


def _options(settings: Settings, mesh: Mesh, *, oversubscribed: bool) -> _native.Options:
    options = _native.Options(
        rank=mesh.own_rank_in_job,
        hosts=mesh.by_rank_in_job(mesh.neighbours.host_of, -1),
        links=mesh.descriptors(),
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
        nccl.choose_network(interface_variables(settings.network_interfaces))
    return options


def _connect(
    settings: Settings, comm: Any, own_host: str, deadline: Deadline, resources: ExitStack
) -> tuple[Mesh, MpiJob | None]:
    if isinstance(comm, Assignment):
        # A member may die when nothing connects it to this one yet. The launcher sees that.
        deadline.is_cancelled = lambda: comm.membership.has_received(ToWorker.BROKEN)
        members = comm.members
        mesh = connect_without_mpi(comm.identity, members, own_host, settings, deadline, resources)
        return mesh, None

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
        return _connect_through(mpi, settings, own_host, deadline, resources), mpi

    own = own or identity.Identity()
    members = identity.chosen_ranks(comm, own.rank, own.size)
    return connect_without_mpi(own, members, own_host, settings, deadline, resources), None


def _connect_through(
    mpi: MpiJob, settings: Settings, own_host: str, deadline: Deadline, resources: ExitStack
) -> Mesh:
    own = {"host": own_host, "name": socket.gethostname(), "secret": secrets.token_hex()}
    records = mpi.allgather(own, deadline)

    mesh = Mesh(mpi.rank, mpi.size, records[0]["secret"].encode(), deadline, resources)
    hosts = [record["host"] for record in records]
    connect_hosts(
        mesh,
        hosts,
        own_host,
        lambda: address_by_name(
            [record["name"] for record in records], settings.network_interfaces
        ),
        lambda listen_address: mpi.allgather(listen_address, deadline),
    )
    return mesh


def _refuse_disagreement(values: dict[int, dict[str, Any]]) -> None:
    for name in next(iter(values.values())):
        given = {rank: repr(value.get(name)) for rank, value in values.items()}
        if len(set(given.values())) > 1:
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


def _count_cores(masks: list[int]) -> int:
    return functools.reduce(operator.or_, masks).bit_count()


def _is_machine_crowded(mesh: Mesh, own_mask: int) -> bool:
    """Containers are hosts of their own, but may take turns on one machine's cores."""
    own = host.machine_id()
    masks = [mask for machine, mask in mesh.allgather([own, own_mask]) if machine == own]
    return _count_cores(masks) < len(masks)


def _share_memory(
    settings: Settings,
    oversubscribed: bool,
    mesh: Mesh,
    size: int,
    resources: ExitStack,
    options: _native.Options,
) -> None:
    """`mesh` is this host's, and `size` the whole job's."""
    sizes = [host.chunk_bytes(oversubscribed), host.last_cache_bytes(), oversubscribed]
    chunk_bytes, cache_bytes, shares_cores = mesh.allgather(sizes)[0]
    own_arena = memfd_create("hvdlib")
    resources.callback(os.close, own_arena)
    arena = mesh.broadcast_descriptor(own_arena)
    heaps = mesh.by_rank_in_job(mesh.allgather_descriptors(_native.heap_descriptor()), -1, size)
    pids = mesh.by_rank_in_job(mesh.pids(), 0, size)
    options.use_shm(
        arena, pids, heaps, chunk_bytes, cache_bytes, shares_cores, settings.pull_threshold
    )
