"""The hvdbench command."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from hvdbench._contenders import Contender, find_mpi, line_up, separate_cores
from hvdbench._group import Group, GroupFailure
from hvdbench._launched import LaunchedGroup, World, under_mpirun
from hvdbench._matrix import Cell, Result, measure
from hvdbench._options import Options, parse_options
from hvdbench._spawned import SpawnedGroup
from hvdbench._table import Table

_DEFAULT_RANKS = 2


def _run_sections(
    options: Options, ranks: int, binding: str, groups: Mapping[Contender, Group], table: Table
) -> list[Result]:
    results = []
    with contextlib.ExitStack() as stack:
        for group in groups.values():
            stack.callback(group.close)
        for dtype in options.dtypes:
            table.section(ranks, dtype, binding)
            for cell in dict.fromkeys(Cell.of_size(ranks, dtype, size) for size in options.sizes):
                measured = measure(cell, groups, options.repeats)
                table.cell(measured)
                results += measured
    return results


def _run_own_ranks(options: Options) -> list[Result]:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds the groups.
    own = find_mpi(sys.executable) if options.peers or "mpi" in options.backends else None
    peers = [own, *map(find_mpi, options.mpi_envs)] if own and options.peers else []
    contenders = line_up(options.backends, own, peers)
    table = Table(contenders, sys.stdout)
    table.begin(options.repeats)
    results = []
    for ranks in options.ranks or [int(os.environ.get("HVDLIB_SIZE", _DEFAULT_RANKS))]:
        cpus = separate_cores(ranks) if options.bind else []
        groups = {each: SpawnedGroup(each, ranks, cpus, options.timeout) for each in contenders}
        binding = "one CPU each" if cpus else "not bound to CPUs"
        results += _run_sections(options, ranks, binding, groups, table)
    return results


def _run_launched_ranks(options: Options, world: World) -> list[Result]:
    if options.ranks not in (None, [world.size]):
        raise GroupFailure(f"--ranks differs from mpirun's {world.size}; leave out one of the two")
    if options.mpi_envs:
        raise GroupFailure("--mpi-env needs hvdbench to start its own ranks; leave out mpirun")
    contenders = line_up(options.backends, world.mpi, [world.mpi] if options.peers else [])
    table = Table(contenders, sys.stdout if world.rank == 0 else io.StringIO())
    table.begin(options.repeats)
    groups = {each: LaunchedGroup(each, world, options.timeout) for each in contenders}
    return _run_sections(options, world.size, "placed by mpirun", groups, table)


def _complaint(results: Sequence[Result]) -> str | None:
    if failed := sum(result.failed for result in results):
        return f"{failed} of {len(results)} rows crashed, hung or gave wrong results"
    if not any(result.ran for result in results):
        return "nothing was measured"
    return None


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(argv)
    # hvdrun's ranks cannot serve the MPI contenders, so its first starts ranks for them all.
    if os.environ.get("HVDLIB_RANK", "0") != "0":
        return 0
    world = None
    try:
        world = World() if under_mpirun() else None
        results = _run_launched_ranks(options, world) if world else _run_own_ranks(options)
        complaint = _complaint(results)
    except GroupFailure as failure:
        complaint = str(failure)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    if complaint is not None and (world is None or world.rank == 0):
        print(f"hvdbench: {complaint}", file=sys.stderr)
    return int(complaint is not None)
