"""horovodrun's flags, and what each means to hvdlib."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from _hvdbase.units import parse_seconds

# Flags that take a value, and the setting that each becomes. A setting's own parser checks it.
SETTINGS = {
    "--start-timeout": ("START_TIMEOUT", "SECONDS", "how long hosts and ranks may take to start"),
    "--gloo-timeout-seconds": ("LINK_TIMEOUT_SECONDS", "SECONDS", "how long a host may be silent"),
    "--elastic-timeout": ("ELASTIC_TIMEOUT", "SECONDS", "how long an elastic job awaits workers"),
    "--fusion-threshold-mb": ("FUSION_THRESHOLD", "MIB", "most data fused into one transfer"),
    "--cache-capacity": ("CACHE_CAPACITY", "N", "signatures remembered for each process set"),
    "--timeline-filename": ("TIMELINE", "FILE", "where to write a timeline"),
    "--stall-check-warning-time-seconds": (
        "STALL_CHECK_TIME_SECONDS",
        "SECONDS",
        "wait before a stall is reported",
    ),
    "--stall-check-shutdown-time-seconds": (
        "STALL_SHUTDOWN_TIME_SECONDS",
        "SECONDS",
        "wait before a stall ends the job",
    ),
}

# By the reason that they have no effect. A trailing "=" marks one that takes a value, and
# "[no-]" one that has a negative form.
_WITHOUT_EFFECT = {
    "hvdlib has no cycle, and starts an operation as soon as it can": (
        "--cycle-time-ms= --[no-]timeline-mark-cycles"
    ),
    "hvdlib has no autotuner": (
        "--[no-]autotune --autotune-log-file= --autotune-warmup-samples= "
        "--autotune-steps-per-sample= --autotune-bayes-opt-max-samples= "
        "--autotune-gaussian-process-noise="
    ),
    "hvdlib chooses its algorithms from the hosts and the message size": (
        "--[no-]hierarchical-allreduce --[no-]hierarchical-allgather --[no-]torus-allreduce"
    ),
    "hvdlib has no log, only Python's warnings and exceptions": (
        "--log-level= --log-without-timestamp --log-with-timestamp --[no-]log-hide-timestamp"
    ),
    "hvdlib manages its own threads and streams": (
        "--thread-affinity= --num-nccl-streams= --[no-]mpi-threads-disable"
    ),
    "hvdrun keeps no cache of its checks": "--disable-cache",
    "MPI's transport is chosen with --mpi-args or MPI's own variables": "--tcp",
}


def _whole(least: int, most: float, what: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= (number := int(text)) <= most:
                return number
        raise argparse.ArgumentTypeError(f"expected {what}, got {text!r}")

    return parse


class _Ignored(argparse.Action):
    """Notes a flag that has no effect. `const` is the reason."""

    def __call__(
        self, parser: Any, options: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        options.ignored = {**options.ignored, flag: self.const}


def _spellings(flag: str) -> Sequence[str]:
    flag = flag.removesuffix("=")
    return list(dict.fromkeys([flag.replace("[no-]", ""), flag.replace("[no-]", "no-")]))


def make_parser(
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
    name: str = "hvdrun",
    release: str | None = None,
) -> argparse.ArgumentParser:
    parser = kind(
        prog=name,
        usage="%(prog)s -np N [option ...] command [argument ...]",
        description="Run a command as the ranks of one hvdlib job. One host needs no MPI.",
        epilog="horovodrun's other flags are accepted, with a note that they have no effect. "
        "The exit status is that of the rank that failed first, or 0.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-v", "--version", action="version", version=release or version("hvdlib"))
    add("-cb", "--check-build", action="store_true", help="list what is available, and exit")
    ranks = _whole(1, float("inf"), "a whole number of ranks, 1 or more")
    add("-np", "--num-proc", type=ranks, metavar="N", help="number of ranks (optional under LSF)")
    add("--config-file", metavar="FILE", help="horovodrun's YAML file; flags win over it")
    add("--verbose", action="store_true", help="show the ranks' hosts and the commands run")
    add("--output-filename", metavar="FOLDER", help="also write FOLDER/rank.N/stdout and stderr")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="put the time before each line",
    )
    add(
        "--grace-period",
        type=_seconds,
        default=0.0,
        metavar="SECONDS",
        help="kill the ranks this long after SIGTERM, SIGINT, SIGHUP or SIGQUIT (default: never)",
    )
    add("command", nargs=argparse.REMAINDER, help="what each rank runs")
    _add_hosts(parser)
    _add_elastic(parser, ranks)

    add = parser.add_argument_group("settings").add_argument
    for flag, (setting, metavar, text) in SETTINGS.items():
        add(flag, dest=setting, metavar=metavar, help=text)
    add("--stall-check", action=argparse.BooleanOptionalAction, help="report stalls (the default)")

    parser.set_defaults(ignored={})
    for reason, flags in _WITHOUT_EFFECT.items():
        for flag in flags.split():
            nargs = None if flag.endswith("=") else 0
            add(
                *_spellings(flag),
                action=_Ignored,
                nargs=nargs,
                const=reason,
                help=argparse.SUPPRESS,
            )
    return parser


def parse_command_line(
    parser: argparse.ArgumentParser,
    arguments: Sequence[str] | None,
    defaults: argparse.Namespace | None = None,
) -> argparse.Namespace:
    """A flag may be shortened. argparse's own way would judge the command's flags too."""
    rest, flags = list(sys.argv[1:] if arguments is None else arguments), []
    actions = parser._option_string_actions  # noqa: SLF001 - argparse lists them nowhere else
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        flag, equals, value = rest.pop(0).partition("=")
        if flag not in actions:
            fitting = {actions[name]: name for name in reversed(actions) if name.startswith(flag)}
            if len(fitting) > 1:
                parser.error(f"{flag} may mean {' or '.join(sorted(fitting.values()))}")
            flag = next(iter(fitting.values()), flag)
        flags.append(flag + equals + value)
        if flag in actions and not equals:
            count = 1 if (nargs := actions[flag].nargs) is None else int(nargs)
            flags, rest = flags + rest[:count], rest[count:]
    options = parser.parse_args(flags, defaults or argparse.Namespace())
    options.command = rest[1:] if rest[:1] == ["--"] else rest
    return options


def _add_elastic(parser: argparse.ArgumentParser, ranks: Callable[[str], int]) -> None:
    add = parser.add_argument_group(
        "elastic jobs", "--min-np, --max-np or --host-discovery-script makes a job elastic"
    ).add_argument
    add("--min-np", "--min-num-proc", type=ranks, metavar="N", help="fewest workers (default: -np)")
    add("--max-np", "--max-num-proc", type=ranks, metavar="N", help="most (default: every slot)")
    add("--slots-per-host", type=ranks, metavar="N", help="for LSF's hosts, and those without")
    resets = _whole(0, float("inf"), "a whole number")
    add("--reset-limit", type=resets, metavar="N", help="how often the workers may change")
    add(
        "--blacklist-cooldown-range",
        type=_seconds,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="seconds until a failed worker's slot is used again (default: never)",
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := parse_seconds(text)) <= 1e9:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text!r}")


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    add = group.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="the hosts, filled in this order")
    add("-hostfile", "--hostfile", metavar="FILE", help="a line for each host: HOST slots=N")
    add("--host-discovery-script", metavar="COMMAND", help="prints the hosts; run every second")
    add = group.add_mutually_exclusive_group().add_argument
    for name, text in (
        ("gloo", "start ranks by ssh, without MPI"),
        ("mpi", "start them by mpirun"),
    ):
        add(f"--{name}", dest="controller", action="store_const", const=name, help=text)
    add("--jsrun", dest="controller", action="store_const", const="jsrun", help=argparse.SUPPRESS)
    add = group.add_argument
    add("-p", "--ssh-port", type=_whole(1, 65535, "a port from 1 to 65535"), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add(
        "--network-interface",
        "--network-interfaces",
        dest="interfaces",
        action="append",
        metavar="NAME,...",
        help="each host uses the first of these that it has",
    )
    add("--mpi-args", metavar="WORDS", help='more for mpirun, as in --mpi-args="-genv A 1"')
    add("--binding-args", metavar="WORDS", help="the same, for binding ranks to cores")
