"""Latency and bandwidth against size, as SVG that needs no script, style sheet or font."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from hvdbench._config.values import format_size
from hvdbench._report.columns import title
from hvdbench._report.results import Row

METRICS = {"latency": "time a call, µs", "bandwidth": "algbw, GB/s"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 610, 40, 320
_WIDTH, _LEGEND_LINE = 640, 19
_LEGEND_COLUMNS = 3
# hvdlib's rows are warm and heavy, and the peers' cool and light.
_WARM = ("#d62728", "#f28e00", "#a0185a", "#8c564b", "#e377c2", "#b8a000")
_COOL = ("#1f77b4", "#2a9d4b", "#7a52c7", "#17a9bd", "#22336b", "#6b8e23")
_DASHES = {"chunked": "7 3", "Iallreduce": "2 3"}


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool

    def place(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        span = scale(self.high) - scale(self.low)
        share = (scale(value) - scale(self.low)) / span if span else 0.5
        return round(self.start + share * (self.end - self.start), 1)


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    # XML forbids control characters, even escaped.
    printable = re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", content)
    return f'<text x="{x}" y="{y}" {attributes}>{escape(printable)}</text>'


def _strokes(rows: Sequence[Row]) -> dict[str, str]:
    """The ways of calling one MPI share its colour."""
    strokes: dict[str, str] = {}
    families: dict[str, list[str]] = {"hvdlib": [], "peer": []}
    for row in rows:
        way, _, vendor = row.contender.partition(" ")
        colour, width, dashes = "#777", 1.5, "1 4"
        if row.role in families:
            family = vendor if way in ("mpi4py", *_DASHES) else row.contender
            if family not in (known := families[row.role]):
                known.append(family)
            palette, width = (_WARM, 2.6) if row.role == "hvdlib" else (_COOL, 1.5)
            colour, dashes = palette[known.index(family) % len(palette)], _DASHES.get(way, "none")
        strokes[row.contender] = (
            f'stroke="{colour}" color="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"'
        )
    return strokes


def _value(row: Row, metric: str) -> float:
    return row.seconds * 1e6 if metric == "latency" else row.size / row.seconds / 1e9


def _value_ticks(values: Sequence[float], logarithmic: bool) -> list[float]:
    if logarithmic:
        low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        return [10.0**power for power in range(low, high + 1)]
    unit = 10.0 ** math.floor(math.log10(max(values) / 6))
    step = next(unit * each for each in (1, 2, 5, 10) if max(values) <= 6 * unit * each)
    return [step * index for index in range(math.ceil(max(values) / step) + 1)]


def _grid(x: _Axis, y: _Axis, sizes: Sequence[int], ticks: Sequence[float]) -> Iterator[str]:
    for tick in ticks:
        yield f'<path d="M{_LEFT} {y.place(tick)}H{_RIGHT}" stroke="#e3e3e3"/>'
        label = f"{tick:,.0f}" if tick >= 1000 else f"{tick:g}"
        yield _text(_LEFT - 6, y.place(tick) + 4, label, 'text-anchor="end"')
    last = -math.inf
    powers = [size for size in sizes if size.bit_count() == 1]
    for size in powers if len(powers) > 2 else sizes:
        if x.place(size) - last >= 56:  # Room for a label.
            last = x.place(size)
            yield f'<path d="M{last} {_TOP}V{_BOTTOM}" stroke="#e3e3e3"/>'
            yield _text(last, _BOTTOM + 17, format_size(size), 'text-anchor="middle"')


def plottable(rows: Sequence[Row]) -> list[Row]:
    """The correct rows, if they cover more than one size."""
    correct = [row for row in rows if row.status == "ok" and row.size]
    return correct if len({row.size for row in correct}) > 1 else []


def as_svg(rows: Sequence[Row], metric: str) -> str:
    """Of plottable rows with one operation, rank count and dtype."""
    rows = sorted(rows, key=lambda row: row.size)
    sizes = sorted({row.size for row in rows})
    # The memory bound leaves the plot where it would flatten everything else.
    scaled = [row for row in rows if row.role != "yardstick" or metric == "latency"] or rows
    ticks = _value_ticks([_value(row, metric) for row in scaled], metric == "latency")
    x = _Axis(sizes[0], sizes[-1], _LEFT, _RIGHT, logarithmic=True)
    y = _Axis(ticks[0], ticks[-1], _BOTTOM, _TOP, logarithmic=metric == "latency")
    heading = f"{title(rows[0])}, {rows[0].dtype}: {METRICS[metric]}"
    strokes = _strokes(sorted(rows, key=lambda row: ("hvdlib", "peer", row.role).index(row.role)))
    lines, legend = [], []
    for index, (name, stroke) in enumerate(strokes.items()):
        own = [row for row in rows if row.contender == name]
        points = [(x.place(row.size), y.place(_value(row, metric))) for row in own]
        path = " ".join(f"{across},{up}" for across, up in points)
        dots = "".join(f'<circle cx="{across}" cy="{up}" r="2.4"/>' for across, up in points)
        lines.append(
            f'<g {stroke}><polyline points="{path}" fill="none"/>'
            f'<g fill="currentColor" stroke="none">{dots}</g></g>'
        )
        line, column = divmod(index, _LEGEND_COLUMNS)
        left, top = 24 + column * 204, _BOTTOM + 42 + line * _LEGEND_LINE
        legend += [f'<path d="M{left} {top - 4}h26" {stroke}/>', _text(left + 32, top, name)]
    height = _BOTTOM + 36 + math.ceil(len(strokes) / _LEGEND_COLUMNS) * _LEGEND_LINE
    window = f"0 {_TOP - 4} {_WIDTH} {_BOTTOM - _TOP + 8}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        _text(_WIDTH / 2, 20, heading, 'text-anchor="middle" font-size="14" font-weight="bold"'),
        *_grid(x, y, sizes, ticks),
        f'<svg y="{_TOP - 4}" width="{_WIDTH}" height="{_BOTTOM - _TOP + 8}" viewBox="{window}">',
        *reversed(lines),
        "</svg>",
        *legend,
        "</svg>\n",
    ]
    return "\n".join(parts)
