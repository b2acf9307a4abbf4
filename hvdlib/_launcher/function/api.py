"""Running a function as a job, from Python."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Iterable[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Calls `func(*args, **kwargs)` on `num_proc` new ranks, and returns the results in rank order.

    `func` must call `init` itself. The call and each result are sent with cloudpickle, and may each
    take up to 2 GiB. The ranks end if the calling process does. Most parameters stand for a flag of
    `hvdrun`.

    Args:
        func: The function to call on every rank.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks.
        min_num_proc: Makes the job elastic, with at least this many workers.
        max_num_proc: Makes the job elastic, with at most this many workers.
        slots: The slots of a host that is listed without a count, and of LSF's hosts.
        reset_limit: How often an elastic job's workers may change.
        cooldown_range: The least and most seconds before an elastic job reuses a failed slot.
        hosts: The hosts and their slots, such as `"a:2,b:4"`. The default is this machine, or the
            allocation in an LSF job.
        hostfile: A file that lists the hosts, instead of `hosts`.
        host_discovery_script: Makes the job elastic, on the hosts that this command prints.
        start_timeout: How many seconds hosts and ranks may take to start.
        ssh_port: The port for ssh.
        ssh_identity_file: The private key for ssh.
        disable_cache: Has no effect. It is accepted for Horovod's sake.
        output_filename: A folder in which to also write `rank.N/stdout` and `rank.N/stderr`.
        verbose: Print the ranks' hosts and the commands that are run.
        use_gloo: Start the ranks by ssh, without MPI.
        use_mpi: Start the ranks by `mpirun`.
        mpi_args: More arguments for `mpirun`.
        network_interface: Another name for `network_interfaces`.
        network_interfaces: The interfaces to use between hosts, in order of preference.
        executable: The Python that runs the ranks. The default is the caller's.
        np: Another name for `num_proc`.
        min_np: Another name for `min_num_proc`.
        max_np: Another name for `max_num_proc`.

    Returns:
        Each rank's result. An elastic job returns those of the workers that were there at its end.

    Raises:
        RuntimeError: The job failed. If a rank raised, the message has the first such traceback.
        ValueError: The arguments are invalid, or the hosts have too few slots.

    Example::

        def train(epochs):
            hvdlib.init()
            return hvdlib.rank() * epochs

        assert hvdlib.run(train, args=(10,), num_proc=2) == [0, 10]
    """
    from hvdlib._launcher.function.caller import run_function

    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if hosts is not None and hostfile is not None:
        raise ValueError("give hosts or hostfile, not both")
    if cooldown_range is not None and len(cooldown_range) != 2:
        raise ValueError(f"cooldown_range must be two numbers of seconds, not {cooldown_range!r}")
    if use_gloo and use_mpi:
        raise ValueError("give use_gloo or use_mpi, not both")
    if (size := operator.index(num_proc if np is None else np)) < 1:
        raise ValueError(f"num_proc must be 1 or more, not {size}")
    if ssh_port is not None and not 0 < int(ssh_port) < 65536:
        raise ValueError(f"ssh_port must be from 1 to 65535, not {ssh_port}")
    interfaces = network_interfaces or network_interface or ""
    values = {
        "num-proc": size,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "min-np": min_np if min_num_proc is None else min_num_proc,
        "max-np": max_np if max_num_proc is None else max_num_proc,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port and int(ssh_port),
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": (interfaces if isinstance(interfaces, str) else ",".join(interfaces))
        or None,
    }
    switches = {
        "disable-cache": disable_cache,
        "verbose": verbose,
        "gloo": use_gloo,
        "mpi": use_mpi,
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += [f"--{name}" for name, given in switches.items() if given]
    if cooldown_range is not None:
        flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    return run_function(
        (func, tuple(args), dict(kwargs or {})), flags, executable or sys.executable
    )
