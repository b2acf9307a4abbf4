"""The command line of hvdrun."""

import argparse
import os
import shlex
import shutil
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec

from _hvdbase import sockets
from _hvdbase.descriptors import fill_standard_descriptors
from _hvdbase.launchers import find_mpirun
from _hvdbase.ranks import name_ranks
from hvdlib._core import queries
from hvdlib._launcher.config import lsf
from hvdlib._launcher.config.flags import SETTINGS, make_parser, parse_command_line
from hvdlib._launcher.config.hosts import Host, parse_hosts, place_ranks, read_hostfile
from hvdlib._launcher.config.plan import Plan, asks_for_elasticity, read_elasticity
from hvdlib._launcher.config.yaml_file import read_config
from hvdlib._launcher.elastic.supervisor import ElasticSupervisor
from hvdlib._launcher.outcome import summarize
from hvdlib._launcher.processes.environment import job_environment
from hvdlib._launcher.processes.local_ranks import StartError
from hvdlib._launcher.processes.output import say
from hvdlib._launcher.supervisor import Supervisor, run_job
from hvdlib._settings import Settings, read_settings


def _usable_mpirun() -> str | None:
    return find_mpirun() if find_spec("mpi4py") else None


def _describe_build() -> str:
    mpi = _usable_mpirun() is not None
    sections: dict[str, dict[str, object]] = {
        "Frameworks": {
            "TensorFlow": find_spec("tensorflow"),
            "Keras": find_spec("keras"),
            "PyTorch": find_spec("torch"),
        },
        "Controllers": {"MPI": mpi, "Gloo (hvdlib's own, by ssh)": shutil.which("ssh")},
        "Tensor Operations": {
            "Shared memory": True,
            "TCP": True,
            "MPI": mpi,
            "NCCL": queries.nccl_built(),
        },
    }
    lines = [f"hvdlib v{version('hvdlib')}:"]
    for title, rows in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in rows.items()]
    return "\n".join(lines)


def _read_quietly(environment: Mapping[str, str]) -> Settings:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The ranks will warn of unknown variables.
        return read_settings(environment)


def _settings(options: argparse.Namespace) -> dict[str, str]:
    variables: dict[str, str] = {}
    for flag, (setting, unit, _) in SETTINGS.items():
        if (value := getattr(options, setting)) is None:
            continue
        in_mib = unit == "MIB" and value.strip()[-1:].isdigit()
        variable = {f"HVDLIB_{setting}": value + "MiB" if in_mib else value}
        try:
            _read_quietly(variable)
        except ValueError as error:
            raise ValueError(f"{flag}: {error}") from None
        variables |= variable
    if options.stall_check is not None:
        variables["HVDLIB_STALL_CHECK_DISABLE"] = str(int(not options.stall_check))
    if options.interfaces:
        variables["HVDLIB_NETWORK_INTERFACES"] = ",".join(options.interfaces)
    return variables


def _needs_ipv6(hosts: Sequence[Host]) -> bool:
    return ":" in next((host.machine() for host in hosts if not host.is_local()), "")


def _choose_mpirun(controller: str | None, hosts: Sequence[Host]) -> str | None:
    if controller == "jsrun":
        raise ValueError("--jsrun is not supported; run jsrun itself, with the command")
    if controller == "gloo" or (controller is None and len(hosts) == 1):
        return None
    if controller is None and _needs_ipv6(hosts):
        return None  # MPICH's mpirun has no IPv6, and Open MPI has it only if it was built so.
    mpirun = _usable_mpirun()
    if controller == "mpi" and mpirun is None:
        raise ValueError("--mpi needs mpirun and mpi4py (pip install mpi4py mpich); or use --gloo")
    return mpirun


def _words(flag: str, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise ValueError(f"{flag}: {str(error).lower()}") from None


def _slots(options: argparse.Namespace) -> dict[str, int]:
    """Empty if neither a flag nor an allocation names the hosts."""
    default = options.slots_per_host or 1
    if options.hostfile is not None:
        return read_hostfile(options.hostfile, default)
    if options.hosts is not None:
        return parse_hosts(options.hosts, default)
    if options.host_discovery_script is not None or not (hosts := lsf.allocated_slots(os.environ)):
        return {}
    if options.slots_per_host:
        return dict.fromkeys(hosts, default)
    if options.num_proc and len(hosts) == 1 and Host(next(iter(hosts)), range(0)).is_local():
        return {}  # As on any one host, the ranks may outnumber the cores.
    return lsf.slots_for_ranks(hosts, options.num_proc, os.environ)


def make_plan(options: argparse.Namespace) -> tuple[Plan, dict[str, str]]:
    """And the flags that have no effect, with the reasons."""
    slots = _slots(options)
    if options.num_proc is None:
        if not sum(slots.values()) or (options.hosts, options.hostfile) != (None, None):
            raise ValueError("the following arguments are required: -np/--num-proc")
        options.num_proc = sum(slots.values())  # The whole allocation.
    slots = slots or {"localhost": options.max_np or options.num_proc}
    command = options.command
    if not command or not command[0].strip():
        raise ValueError("no command to run; for example: hvdrun -np 4 python train.py")
    is_elastic = asks_for_elasticity(options)
    hosts = [] if is_elastic else place_ranks(options.num_proc, slots)
    mpirun = None if is_elastic else _choose_mpirun(options.controller, hosts)
    environment = job_environment(os.environ, for_mpirun=bool(mpirun)) | _settings(options)
    here = not is_elastic and all(host.is_local() for host in hosts)
    # With nothing to time, a bad variable is for the ranks to report, if they use hvdlib at all.
    settings = Settings() if here and not mpirun else _read_quietly(environment)

    mpi = {"--mpi-args": options.mpi_args, "--binding-args": options.binding_args}
    ssh = {"-p": options.ssh_port, "-i": options.ssh_identity_file}
    ignored = dict(options.ignored)
    elasticity = None
    if is_elastic:
        elasticity = read_elasticity(options, slots, settings.elastic_timeout)
    else:
        elastic = {
            "--elastic-timeout": options.ELASTIC_TIMEOUT,
            "--reset-limit": options.reset_limit,
            "--blacklist-cooldown-range": options.blacklist_cooldown_range,
        }
        ignored |= {
            flag: "this job is not elastic" for flag in elastic if elastic[flag] is not None
        }
    master = environment.get("MASTER_ADDR", "")
    if len(hosts) > 1 and not here and sockets.is_loopback(master):
        ignored[f"MASTER_ADDR={master}"] = "the other hosts cannot reach rank 0 there"
        del environment["MASTER_ADDR"]
    if mpirun is None:
        ignored |= {flag: "this job does not use mpirun" for flag in mpi if mpi[flag]}
    if here:
        unused = ssh | {"--network-interface": options.interfaces}
        ignored |= {flag: "every rank is on this host" for flag in unused if unused[flag]}
    elif ssh["-i"] and not os.path.exists(os.path.expanduser(ssh["-i"])):
        raise ValueError(f"--ssh-identity-file: there is no file {ssh['-i']}")
    plan = Plan(
        command=command,
        hosts=hosts,
        environment=environment,
        mpirun=mpirun,
        mpi_arguments=[word for flag, text in mpi.items() for word in _words(flag, text)],
        ssh_arguments=[word for flag in ssh if ssh[flag] for word in (flag, str(ssh[flag]))],
        interfaces=",".join(settings.network_interfaces.replace(",", " ").split()),
        start_timeout=settings.start_timeout,
        link_timeout=settings.link_timeout_seconds,
        grace_period=options.grace_period,
        output_folder=options.output_filename,
        timestamps=options.prefix_output_with_timestamp,
        verbose=options.verbose,
        elasticity=elasticity,
    )
    return plan, ignored


def main(argv: Sequence[str] | None = None, parser: argparse.ArgumentParser | None = None) -> int:
    parser = parser or make_parser()
    options = parse_command_line(parser, argv)
    if options.check_build:
        print(_describe_build())
        return 0
    fill_standard_descriptors()
    try:
        if options.config_file is not None:
            defaults = parser.parse_args(read_config(options.config_file))
            options = parse_command_line(parser, argv, defaults)
        plan, ignored = make_plan(options)
    except ValueError as error:
        parser.error(str(error))
    for flag, reason in ignored.items():
        say(f"{flag} has no effect: {reason}")
    if plan.verbose:
        for host in plan.hosts:
            say(f"{name_ranks(host.ranks)} on {host.name}")
    try:
        history = run_job(plan, ElasticSupervisor if plan.elasticity else Supervisor)
    except StartError as error:
        say(str(error))
        return error.status
    status, messages = summarize(history)
    for message in messages:
        say(message)
    return status
