"""Placing the ranks on a Ray cluster, and calling functions on them."""

from __future__ import annotations

import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("hvdlib.ray needs Ray: pip install ray") from error
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvdlib._launcher.config.hosts import Host
from hvdlib._launcher.processes.environment import rank_variables, run_variables
from hvdlib.compat._finder import is_installed
from hvdlib.ray._worker import Worker

T = TypeVar("T")

_GRACE_AFTER_FAILURE = 5.0


@dataclass(frozen=True)
class _Settings:
    timeout_s: float
    placement_group_timeout_s: float
    nics: str


def _require_count(name: str, value: object) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}")
    return value


def _refuse_elastic(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} asks for an elastic job, which only hvdrun can run")


class RayExecutor:
    """Runs the ranks of a job as actors on a Ray cluster.

    The ranks last from `start` to `shutdown`. The functions that you run on them must call `init`.
    Give either `num_workers` or `num_hosts`.

    Args:
        settings: The result of `create_settings`.
        num_workers: The number of ranks, packed onto as few nodes as possible.
        num_hosts: The number of nodes to spread the ranks over.
        num_workers_per_host: The number of ranks on each of those nodes.
        cpus_per_worker: The CPUs that each rank reserves. On a machine with too few, first call
            `ray.init(num_cpus=...)`.
        use_gpu: Reserve GPUs too. A rank sees those of all ranks on its node, in rank order, so
            its own is number `local_rank()`.
        gpus_per_worker: The GPUs that each rank reserves, 1 by default. With `n`, a rank's own
            start at `n * local_rank()`. With a fraction, call `pin_device(allow_sharing=True)`.
        use_current_placement_group: With `num_workers`, use the caller's placement group if it
            has one.
        min_workers: Must be `None`, since elastic jobs on Ray are not supported.
        max_workers: Must be `None`.
        reset_limit: Must be `None`.
        cooldown_range: Must be `None`.
        elastic_timeout: Has no effect.
        override_discovery: Has no effect.

    Example::

        executor = RayExecutor(num_workers=4)
        executor.start()
        results = executor.run(train, args=[10])
        executor.shutdown()
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: str | Iterable[str] | None = None,
    ) -> _Settings:
        """Returns a `settings` argument for `RayExecutor`.

        Args:
            timeout_s: How many seconds `init` waits for the other ranks.
            ssh_identity_file: Ignored with a warning, since Ray starts the ranks.
            ssh_str: Ignored with a warning.
            placement_group_timeout_s: How many seconds `start` waits for Ray's resources.
            nics: The network interfaces to use between nodes, in order of preference.
        """
        if ssh_identity_file or ssh_str:
            warnings.warn("the ssh settings have no effect: Ray starts the ranks", stacklevel=2)
        names = nics if isinstance(nics, str) else ",".join(nics or ())
        return _Settings(timeout_s, placement_group_timeout_s, names)

    def __init__(
        self,
        settings: _Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        _refuse_elastic(
            min_workers=min_workers,
            max_workers=max_workers,
            reset_limit=reset_limit,
            cooldown_range=cooldown_range,
        )
        if (num_workers is None) == (num_hosts is None):
            raise ValueError("give either num_workers or num_hosts")
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        # A bundle of the placement group is one rank's resources, or one host's.
        self._spread = num_hosts is not None
        if self._spread:
            self._bundles = _require_count("num_hosts", num_hosts)
            self._per_bundle = _require_count("num_workers_per_host", num_workers_per_host)
        else:
            self._bundles, self._per_bundle = _require_count("num_workers", num_workers), 1
        self._cpus = cpus_per_worker
        self._gpus = (gpus_per_worker or 1) if use_gpu else 0
        self._use_current_group = use_current_placement_group and not self._spread
        self._own_group: Any = None
        self.settings = settings or self.create_settings()
        self.num_workers = self._bundles * self._per_bundle
        self.workers: list[Any] = []  # The actors, in rank order.

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Reserves the resources, and starts the ranks.

        Args:
            executable_cls: A class of which each rank creates one instance. `execute` and
                `execute_single` pass that instance to your function.
            executable_args: The positional arguments for that class.
            executable_kwargs: Its keyword arguments.
            extra_env_vars: Environment variables for every rank, such as your own `MASTER_ADDR`
                or `MASTER_PORT`.

        Raises:
            TimeoutError: Ray did not find the resources within `placement_group_timeout_s`.
        """
        if self.workers:
            raise RuntimeError("this RayExecutor has been started already")
        try:
            self._create_workers()
            self._assign_ranks({name: str(v) for name, v in (extra_env_vars or {}).items()})
            if executable_cls is not None:
                call = executable_cls, executable_args or (), executable_kwargs or {}
                _gather([worker.create.remote(*call) for worker in self.workers])
        except BaseException:
            self.shutdown()
            raise

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Any] | None = None,
    ) -> list[T]:
        """Calls `fn(*args, **kwargs)` on every rank, and returns the results in rank order.

        If `fn` raises on a rank, that rank calls `hvdlib.shutdown` so that the others stop waiting
        for it, and its error is raised here. `callbacks` are ignored with a warning.
        """
        _warn_of(callbacks)
        return _gather(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like `run`, but returns at once, with a Ray object reference for each rank's result."""
        return [worker.call.remote(fn, args or (), kwargs or {}) for worker in self._started()]

    def execute(self, fn: Callable[[Any], T], callbacks: Sequence[Any] | None = None) -> list[T]:
        """Like `run`, but passes `fn` the rank's instance of `executable_cls`, or `None`."""
        _warn_of(callbacks)
        return _gather([worker.execute.remote(fn) for worker in self._started()])

    def execute_single(self, fn: Callable[[Any], T]) -> T:
        """Like `execute`, but calls `fn` only on rank 0, and returns that one result."""
        result: T = ray.get(self._started()[0].execute.remote(fn))
        return result

    def shutdown(self) -> None:
        """Ends the ranks and frees their resources. You can call `start` again afterwards."""
        while self.workers:
            ray.kill(self.workers.pop())
        if self._own_group is not None:
            ray.util.remove_placement_group(self._own_group)
            self._own_group = None

    def _started(self) -> list[Any]:
        if not self.workers:
            raise RuntimeError("call RayExecutor.start() first")
        return self.workers

    def _create_workers(self) -> None:
        current = ray.util.get_current_placement_group() if self._use_current_group else None
        group = current or self._reserve()
        actor: Any = ray.remote(Worker)
        for number in range(self.num_workers):
            bundle = -1 if current else number // self._per_bundle
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            needs = {"num_cpus": self._cpus, "num_gpus": self._gpus}
            self.workers.append(actor.options(scheduling_strategy=strategy, **needs).remote())

    def _reserve(self) -> Any:
        needs = {"CPU": self._cpus, "GPU": self._gpus}
        bundle = {name: amount * self._per_bundle for name, amount in needs.items() if amount}
        strategy = "STRICT_SPREAD" if self._spread else "PACK"
        self._own_group = ray.util.placement_group([bundle] * self._bundles, strategy)
        seconds = self.settings.placement_group_timeout_s
        if not ray.wait([self._own_group.ready()], timeout=seconds)[0]:
            raise self._shortage(f"{self._bundles} x {bundle} ({strategy})")
        return self._own_group

    def _shortage(self, wanted: str) -> TimeoutError:
        return TimeoutError(
            f"Ray did not place {wanted} within {self.settings.placement_group_timeout_s:g} s "
            f"(placement_group_timeout_s). The cluster has {ray.available_resources()} free"
        )

    def _assign_ranks(self, extra: dict[str, str]) -> None:
        """A node's ranks are neighbours."""
        asked = [worker.node.remote() for worker in self.workers]
        # A group of our own is known to have room. The caller's may have none.
        seconds = None if self._own_group else self.settings.placement_group_timeout_s
        if ray.wait(asked, num_returns=len(asked), timeout=seconds)[1]:
            raise self._shortage(f"{self.num_workers} workers in the current placement group")
        by_node: dict[tuple[str, str], list[Any]] = {}
        for worker, node in zip(self.workers, ray.get(asked), strict=True):
            by_node.setdefault(node, []).append(worker)
        self.workers, hosts = [], []
        for (_, address), workers in by_node.items():
            hosts.append(Host(address, range(len(self.workers), len(self.workers) + len(workers))))
            self.workers += workers

        secret, nics = secrets.token_hex(32), self.settings.nics
        common = {"HVDLIB_SECRET": secret, "HVDLIB_START_TIMEOUT": str(self.settings.timeout_s)}
        if nics:
            common["HVDLIB_NETWORK_INTERFACES"] = nics
        if len(hosts) > 1:
            serving = self.workers[0].serve_rendezvous.remote(secret, self.num_workers, nics)
            common["HVDLIB_ADDRESS"] = ray.get(serving)
        common |= run_variables()
        common |= ray.get(self.workers[0].choose_master.remote(len(hosts) > 1, nics))
        as_horovod = is_installed()
        own = rank_variables(hosts, list(by_node))
        ranks = zip(self.workers, self._visible_gpus(hosts), own, strict=True)
        ray.get([w.set_rank.remote(common | gpus | extra | v, as_horovod) for w, gpus, v in ranks])

    def _visible_gpus(self, hosts: Sequence[Host]) -> list[dict[str, str]]:
        """Ray shows an actor only its own. A rank sees those of its node's ranks, in their order,
        so that its local rank is a device index, and NCCL finds the direct paths between them."""
        if not self._gpus:
            return [{}] * self.num_workers
        reserved = ray.get([worker.gpus.remote() for worker in self.workers])
        variables = []
        for host in hosts:
            gpus = dict.fromkeys(gpu for rank in host.ranks for gpu in reserved[rank])
            variables += [{"CUDA_VISIBLE_DEVICES": ",".join(gpus)}] * len(host.ranks)
        return variables


def _warn_of(callbacks: Sequence[Any] | None) -> None:
    if callbacks:
        warnings.warn("callbacks have no effect: hvdlib has no ray_logger", stacklevel=3)


def _gather(references: list[Any]) -> list[Any]:
    """A rank that lost a peer may report sooner than the peer, whose error is the one to raise."""
    pending, results = references, {}
    secondary: list[Exception] = []
    end: float | None = None
    while pending:
        left = None if end is None else max(0, end - time.monotonic())
        ready, pending = ray.wait(pending, timeout=left)
        if not ready:
            break
        try:
            results[ready[0]] = ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            if "PeerLostError" not in str(error):  # TensorFlow's errors hold the name too.
                raise
            secondary.append(error)
            end = end or time.monotonic() + _GRACE_AFTER_FAILURE
    if secondary:
        raise secondary[0]
    return [results[reference] for reference in references]
