"""The command line of hvdrun."""

import argparse
import contextlib
import os
from collections.abc import Sequence
from importlib.metadata import version

from hvdlib._launcher.environment import rank_environments
from hvdlib._launcher.job import StartError, run_job
from hvdlib._launcher.outcome import judge


def _rank_count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (count := int(text)) >= 1:
            return count
    raise argparse.ArgumentTypeError(f"expected a whole number of ranks, 1 or more, got {text!r}")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="hvdrun",
        usage="hvdrun -np N command [argument ...]",
        description="Run a command as the ranks of one hvdlib job on this host. Needs no MPI.",
        epilog="The exit status is that of the rank that failed first, or 0.",
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--version", action="version", version=version("hvdlib"))
    parser.add_argument(
        "-np", "--num-proc", type=_rank_count, required=True, metavar="N", help="number of ranks"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command or not options.command[0].strip():
        parser.error("no command to run; for example: hvdrun -np 4 python train.py")
    return options


def _say(message: str) -> None:
    # The exit status must survive a closed stderr.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"hvdrun: {message}\n"))


def _fill_standard_descriptors() -> None:
    """One that was closed would otherwise be taken by a pipe of ours, and get the ranks' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    _fill_standard_descriptors()
    try:
        history = run_job(options.command, rank_environments(options.num_proc, os.environ))
    except StartError as error:
        _say(str(error))
        return error.status
    status, messages = judge(history)
    for message in messages:
        _say(message)
    return status
