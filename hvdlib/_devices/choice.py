"""This rank's GPU, and the checks that every framework's `pin_device` shares.

Nothing here communicates: `init` has told every rank what the others see.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from _hvdbase.descriptors import fill_standard_descriptors
from _hvdbase.ranks import name_ranks
from hvdlib._bootstrap.job import Job
from hvdlib._core.queries import local_rank
from hvdlib._core.runtime import Runtime, current_runtime
from hvdlib._core.warnings import warn_caller
from hvdlib._cuda.visible import View, current_view, indices_in_use, visibility
from hvdlib._errors import DeviceError
from hvdlib._net import notices

_PIN_SOONER = (
    "Call pin_device() straight after init(), before any tensor or model is made. To ask whether "
    "there is a GPU, use `local_device() is not None`, which initialises nothing."
)


@dataclass(frozen=True)
class Choice:
    view: View
    index: int | None = None
    sharers: tuple[int, ...] = ()  # the other ranks to which the plan gives this GPU

    @property
    def uuid(self) -> str:
        assert self.index is not None
        return self.view.gpus[self.index].uuid


def assign(views: Sequence[Sequence[str]]) -> list[str | None]:
    """Each rank's UUID, given the UUIDs that each rank sees. Every rank computes the same plan.

    Ranks are placed in order. A rank takes the least loaded GPU that it can *reach*: one that it
    sees, or one to which an earlier rank can move to make room. Among equals it takes the one that
    moves the fewest ranks, then the first in its own list. No plan has a lighter heaviest load, so
    ranks share only if they must. Ranks that all see the same n GPUs get `local_rank % n`.

    Hosts need no mention, because UUIDs differ between machines.
    """
    chosen: list[str | None] = [None] * len(views)
    users: defaultdict[str, list[int]] = defaultdict(list)
    for rank, view in enumerate(views):
        movers = dict.fromkeys(view, rank)  # for each reachable GPU, the rank that would go there
        reachable = list(movers)
        for gpu in reachable:  # grows: a breadth-first search
            for user in users[gpu]:
                further = [other for other in views[user] if other not in movers]
                movers |= dict.fromkeys(further, user)
                reachable += further
        target = min(reachable, key=lambda gpu: len(users[gpu]), default=None)
        while target is not None:
            mover = movers[target]
            users[target].append(mover)
            chosen[mover], target = target, chosen[mover]
            if target is not None:
                users[target].remove(mover)
    return chosen


_plan = functools.lru_cache(maxsize=1)(assign)


def choose(job: Job) -> Choice:
    fill_standard_descriptors()
    view = current_view()
    if not view.gpus:
        return Choice(view)
    if job.slots:
        # Workers stay on their GPUs while the ranks change. Claims find those that share one.
        return Choice(view, job.slots[job.rank] % len(view.gpus))
    if tuple(view.uuids) != job.gpus[job.rank]:
        # The program changed its list after init, and so probably the peers' lists too.
        return Choice(view, local_rank() % len(view.gpus))
    planned = _plan(job.gpus)
    own = planned[job.rank]
    assert own is not None
    sharers = (rank for rank, uuid in enumerate(planned) if uuid == own and rank != job.rank)
    return Choice(view, view.uuids.index(own), tuple(sharers))


def local_device() -> int | None:
    """Returns this rank's GPU as an index into the visible ones, or `None` if it sees none.

    Call it after `init`. It does not wait for other ranks, and does not initialise CUDA. It warns
    if another rank gets the same GPU, unless `HVDLIB_ALLOW_GPU_SHARING=1` is set or `pin_device`
    has succeeded.

    Raises:
        DeviceError: The child process that lists the GPUs crashed, or gave no answer in 60 s.
    """
    runtime = current_runtime()
    choice = _choose_or_warn(runtime.job)
    allowed = runtime.settings.allow_gpu_sharing or runtime.has_pinned_gpu
    if choice.sharers and not allowed:
        warn_caller(str(_shared(runtime.job, choice, choice.sharers)), RuntimeWarning)
    return choice.index


def pin(
    framework: str,
    count_gpus: Callable[[], int],
    select: Callable[[int, bool], None],
    allow_sharing: bool | None,
) -> int | None:
    """`select(index, sharing is allowed)` makes that GPU the framework's."""
    if allow_sharing is not None and not isinstance(allow_sharing, bool):
        raise TypeError(f"allow_sharing must be True, False or None, not {allow_sharing!r}")
    runtime = current_runtime()
    job = runtime.job
    allowed = runtime.settings.allow_gpu_sharing if allow_sharing is None else allow_sharing
    choice = _choose_or_warn(job)
    if choice.index is None:
        return None
    others = [index for index in indices_in_use() if index != choice.index]
    if not _agrees(framework, count_gpus(), choice):
        return None
    if others:
        raise too_late(
            choice.index,
            f"this process already has a CUDA context on {_name_gpus(others)}. "
            "tf.test.is_gpu_available() and device_lib.list_local_devices() create one on every "
            'GPU, and a tensor on "cuda" creates one on GPU 0',
        )
    try:
        sharers = {*choice.sharers, *_claim(runtime, choice.uuid)}
        if sharers and not allowed:
            raise _shared(job, choice, sharers)
        select(choice.index, allowed)
    except BaseException:
        if not runtime.has_pinned_gpu:
            runtime.gpu_claim.close()
        raise
    runtime.has_pinned_gpu = True
    return choice.index


def too_late(index: int, reason: str) -> DeviceError:
    rank = current_runtime().job.rank
    message = f"it is too late to pin rank {rank} to GPU {index}: {reason}. {_PIN_SOONER}"
    return DeviceError(message, [rank])


def _choose_or_warn(job: Job) -> Choice:
    choice = choose(job)
    if choice.view.faulty:
        warn_caller(f"rank {job.rank} gets no GPU: {choice.view.why_none}", RuntimeWarning)
    return choice


def _agrees(framework: str, count: int, choice: Choice) -> bool:
    """Whether the framework sees the driver's GPUs. If it sees only some, indices mean nothing."""
    rank, visible = current_runtime().job.rank, len(choice.view.gpus)
    if count == visible:
        return True
    seen = f"{framework} sees {count} of the {visible} GPU(s) that the driver offers rank {rank}"
    stale = "it may have looked for GPUs before CUDA_VISIBLE_DEVICES was changed"
    if count:
        raise DeviceError(f"{seen} with {visibility()}; {stale}. {_PIN_SOONER}", [rank])
    warn_caller(
        f"{seen}, so nothing is pinned. It may lack CUDA support or libraries, or {stale}",
        RuntimeWarning,
    )
    return False


def _shared(job: Job, choice: Choice, sharers: Iterable[int]) -> DeviceError:
    ranks = [job.rank, *sharers]
    return DeviceError(
        f"{name_ranks(ranks)} would share {choice.uuid}, which is GPU {choice.index} of the "
        f"{len(choice.view.gpus)} that rank {job.rank} sees with {visibility()}. Start fewer ranks "
        "or give them more GPUs. To share, call pin_device(allow_sharing=True) or set "
        "HVDLIB_ALLOW_GPU_SHARING=1",
        ranks,
    )


def _name_gpus(indices: list[int]) -> str:
    return ("GPU " if len(indices) == 1 else "GPUs ") + ", ".join(map(str, indices))


def _claim(runtime: Runtime, uuid: str) -> list[int]:
    """Replaces this rank's claim. Returns the other ranks of its host that hold one on `uuid`.

    A *claim* is a notice (see `_net.notices`) made of the job, the GPU and the rank. A rank claims
    before it looks for the claims of others, so of two ranks that pin one GPU at least one sees the
    other, and neither waits. The kernel drops the claims of a rank that dies.
    """
    job = runtime.job

    def address(rank: int) -> str:
        return notices.address(job.token, f"rank {rank} has {uuid}")

    own_host = job.hosts[job.rank]
    peers = [rank for rank, host in enumerate(job.hosts) if host == own_host and rank != job.rank]
    if peers and not notices.is_held(address(job.rank)):
        runtime.gpu_claim.close()
        runtime.gpu_claim.enter_context(notices.hold(address(job.rank)))
    return [peer for peer in peers if notices.is_held(address(peer))]
