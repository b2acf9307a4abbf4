"""The terminal report, printed cell by cell as the results come."""

import os
import platform
import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

from hvdbench._contenders import Contender
from hvdbench._matrix import Result
from hvdbench._values import format_size

_COLUMNS = {
    "time us": 11,
    "algbw GB/s": 10,
    "busbw GB/s": 10,
    "wrong": 5,
    "spread": 6,
    "vs peer": 7,
    "extra MiB": 9,
}
_SIZE_WIDTH = 10


def _processor() -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def _bandwidth(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.{2 if bytes_per_second >= 1e8 else 4}f}"


def _align(values: Sequence[str]) -> str:
    return "  ".join(x.rjust(width) for x, width in zip(values, _COLUMNS.values(), strict=True))


def _figures(result: Result, fastest_peer: float | None) -> str:
    if result.failure is not None:
        return f"FAILED: {result.failure}"
    if result.missing is not None:
        return f"missing: {result.missing}"
    figures = [
        f"{result.seconds * 1e6:,.{2 if result.seconds < 1e-4 else 0}f}",
        _bandwidth(result.algbw),
        _bandwidth(result.busbw),
        str(result.wrong),
        "-" if result.spread is None else f"{result.spread:.0%}",
        "-" if fastest_peer is None or result.wrong else f"{fastest_peer / result.seconds:.2f}x",
        "-" if result.extra_bytes is None else f"{result.extra_bytes / 2**20:.1f}",
    ]
    return _align(figures)


class Table:
    def __init__(self, contenders: Sequence[Contender], out: TextIO) -> None:
        self._contenders = contenders
        self._width = max(len(contender.name) for contender in contenders)
        self._out = out

    def begin(self, repeats: int) -> None:
        cpus = len(os.sched_getaffinity(0))
        self._print(f"hvdlib {version('hvdlib')} on {_processor()}, {cpus} usable CPUs")
        for each in self._contenders:
            if each.mpi is not None and not each.missing:
                self._print(f"{each.name}: {each.mpi.vendor} {each.mpi.version}, {each.mpi.python}")
        self._print(f"time: the median of {repeats} samples, each on its slowest rank")
        self._print("vs peer: the fastest peer's time over this one's, so above 1x is faster")

    def section(self, ranks: int, dtype: str, binding: str) -> None:
        plural = "s" if ranks > 1 else ""
        self._print(f"\nIn-place allreduce sum, {dtype}, {ranks} rank{plural}, {binding}")
        self._row("size", "contender", _align(list(_COLUMNS)))

    def cell(self, results: Sequence[Result]) -> None:
        peers = [x.seconds for x in results if x.contender.is_peer and x.ran and not x.wrong]
        for result in results:
            figures = _figures(result, min(peers, default=None))
            self._row(format_size(result.cell.size), result.contender.name, figures)
            if result.failure is not None and result.failure.output:
                self._print(textwrap.indent(result.failure.output, " " * _SIZE_WIDTH + "  | "))

    def _row(self, size: str, name: str, rest: str) -> None:
        self._print(f"{size:>{_SIZE_WIDTH}}  {name:<{self._width}}  {rest}")

    def _print(self, line: str) -> None:
        print(line, file=self._out, flush=True)
