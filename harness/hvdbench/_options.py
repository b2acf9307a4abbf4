"""The flags of hvdbench."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from hvdbench import _values

_T = TypeVar("_T")
_BACKENDS = ("shm", "mpi")
_PEERS = ("mpi4py",)


@dataclass(frozen=True)
class Options:
    ranks: list[int] | None  # None leaves the choice to the launcher, or to the default.
    sizes: list[int]
    dtypes: list[str]
    backends: list[str]
    peers: list[str]
    mpi_envs: list[str]
    repeats: int
    timeout: float
    bind: bool


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hvdbench",
        description="Time and check hvdlib's allreduce beside mpi4py's. Starts its own ranks, or "
        "runs under mpirun. Lists are separated by commas or spaces.",
        epilog="The exit status is 1 after a wrong result, a crash or a hang, whatever the speed.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("hvdlib"))
    listed = partial(parser.add_argument, nargs="+", action="extend")
    listed("-np", "--ranks", metavar="N", help="rank counts (default: 2, or the launcher's)")
    listed(
        "--sizes",
        metavar="SIZE",
        help="bytes a rank, such as 64k or 1MiB; FIRST:LAST doubles from one to the other, and "
        "FIRST:LAST:xN multiplies by N (default: 8:128M:x8)",
    )
    listed("--dtypes", metavar="DTYPE", help="NumPy names, or bfloat16 (default: float32)")
    listed("--backends", metavar="NAME", help=f"of {', '.join(_BACKENDS)} (default: all)")
    listed("--peers", metavar="NAME", help=f"{', '.join(_PEERS)} or none (default: all)")
    listed(
        "--mpi-env",
        metavar="PATH",
        help="a further virtual environment, or its python, with NumPy, mpi4py and another MPI",
    )
    parser.add_argument("--repeats", default="7", metavar="N", help="samples a cell (default: 7)")
    parser.add_argument(
        "--timeout",
        default="60",
        metavar="SECONDS",
        help="how long one sample or check may take before it counts as hung (default: 60)",
    )
    parser.add_argument(
        "--bind",
        default="core",
        choices=("core", "none"),
        type=lambda text: text.strip().lower(),
        help="core gives each rank a CPU of its own if there are enough (default: core)",
    )
    return parser


def _parse_peers(text: str) -> list[str]:
    names = _values.parse_names(text, (*_PEERS, "none"))
    if "none" in names and len(names) > 1:
        raise ValueError("none cannot be combined with a peer")
    return [name for name in names if name != "none"]


def parse_options(argv: Sequence[str] | None) -> Options:
    parser = _parser()
    given = parser.parse_args(argv)

    def read(name: str, parse: Callable[[str], _T], default: str = "") -> _T:
        value = getattr(given, name)
        # Joined first, because the shell splits `64 KiB` in two.
        text = " ".join(value) if isinstance(value, list) else value
        try:
            return parse(default if text is None else text)
        except ValueError as error:
            parser.error(f"--{name}: {error}")

    options = Options(
        ranks=read("ranks", _values.parse_counts) if given.ranks else None,
        sizes=read("sizes", _values.parse_sizes, "8:128M:x8"),
        dtypes=read("dtypes", _values.parse_dtypes, "float32"),
        backends=read(
            "backends", partial(_values.parse_names, known=_BACKENDS), " ".join(_BACKENDS)
        ),
        peers=read("peers", _parse_peers, " ".join(_PEERS)),
        mpi_envs=given.mpi_env or [],
        repeats=read("repeats", _values.parse_count),
        timeout=read("timeout", _values.parse_seconds),
        bind=given.bind == "core",
    )
    if options.mpi_envs and "mpi4py" not in options.peers:
        parser.error("--mpi-env adds an mpi4py peer, which --peers leaves out")
    return options
