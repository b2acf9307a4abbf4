"""The report as one page, with no script and nothing to fetch."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from hvdbench._report import columns
from hvdbench._report.plots import Metric, as_svg, plottable
from hvdbench._report.results import Report, Role, Row, Status, TargetResult, sections

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1300px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc; font-size: 1.2em }
.side { display: flex; flex-wrap: wrap; gap: 0 1em; align-items: flex-start }
.side > svg { max-width: 100%; height: auto }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 2px 9px; text-align: left; vertical-align: top }
.wide th, .wide td { white-space: nowrap }
th.figure, td.figure { text-align: right }
thead th { border-bottom: 1px solid #888 }
tr.first td { border-top: 1px solid #ddd }
tr.hvdlib { background: #fff6ec }
tr.faint { color: #666 }
.bad, tr.bad { color: #b00020; font-weight: bold }
pre { margin: 0; font-weight: normal; white-space: pre-wrap }
summary { cursor: pointer; margin: .5em 0 }
"""
_LEGEND = (
    "Time is the median of the samples, each taken on its slowest rank. With fresh data the inputs "
    "are rewritten before each call, and the time of that is subtracted. “vs peer” is the fastest "
    "peer's time over the row's in the same turn, so above 1x is faster. Efficiency is the "
    "baseline's time over the row's: the memory bound or the bare loop, one allreduce of a burst's "
    "bytes, a step without communication, or the fewest operations in flight. “near” and “far” "
    "are the samples in which the CPUs of ranks 0 and 1 did, or did not, share a cache."
)


def _cells(values: Sequence[str], tag: str = "td", kind: str = "") -> str:
    return "".join(f'<{tag} class="{kind}">{escape(value)}</{tag}>' for value in values)


def _table(head: str, lines: Sequence[str]) -> str:
    body = "\n".join(lines)
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def _facts(facts: Mapping[str, object]) -> str:
    known = [(name, str(value)) for name, value in facts.items() if value]
    lines = [f"<tr>{_cells([name], 'th')}{_cells([value])}</tr>" for name, value in known]
    return f"<table>{''.join(lines)}</table>"


def _rows(rows: Sequence[Row]) -> str:
    lines, cell = [], None
    for row in columns.without_repeats(rows, set()):
        kind = "bad" if row.failed else "faint" if not row.ran or row.role == Role.BASELINE else ""
        kind += " hvdlib" * (row.role == Role.HVDLIB) + " first" * (row.cell != cell)
        cell = row.cell
        if row.ran:
            rest = _cells(columns.figures(row), kind="figure")
        else:
            said = f"{columns.not_run_text(row)}\n{row.output}".strip()
            rest = f'<td colspan="{len(columns.headings(row))}"><pre>{escape(said)}</pre></td>'
        names = _cells([columns.size_name(row)], kind="figure") + _cells(
            [row.dtype, row.implementation]
        )
        lines.append(f'<tr class="{kind}">{names}{rest}</tr>')
    head = _cells(["size"], "th", "figure") + _cells(["type", "implementation"], "th")
    return _table(head + _cells(columns.headings(rows[0]), "th", "figure"), lines)


def _section(number: int, rows: Sequence[Row]) -> Iterator[str]:
    yield f'<h2 id="s{number}">{escape(columns.section_title(rows[0]))}</h2>'
    plotted = False
    for chosen in plottable(rows):
        plotted = True
        plots = (as_svg(chosen, each) for each in (Metric.LATENCY, Metric.BANDWIDTH))
        yield f'<div class="side">{"".join(plots)}</div>'
    shown = "" if plotted and not any(row.failed for row in rows) else " open"
    yield f"<details{shown}><summary>Figures</summary>{_rows(rows)}</details>"


def _targets(results: list[TargetResult]) -> Iterator[str]:
    if results:
        kinds = {True: "", False: "bad", None: "faint"}
        lines = [
            f'<tr class="{kinds[each.met]}">{_cells(columns.target_fields(each))}</tr>'
            for each in results
        ]
        yield f'<h2 id="targets">{columns.target_summary(results)}</h2>'
        yield _table(_cells(columns.TARGET_HEADINGS, "th"), lines)


def _summary(report: Report) -> str:
    failed = sum(row.failed for row in report.rows)
    missing = sum(row.status == Status.MISSING for row in report.rows)
    text = (
        f"{len(report.rows)} rows: {failed} crashed, hung or gave wrong results; {missing} missing."
    )
    text += "" if report.complete else " The run was cut short."
    return f'<p class="{"bad" if failed or not report.complete else ""}">{text}</p>'


def as_html(report: Report) -> str:
    grouped = list(enumerate(sections(report.rows), 1))
    links = [(f"s{number}", columns.section_title(rows[0])) for number, rows in grouped]
    links += [("targets", columns.target_summary(report.targets))] if report.targets else []
    versions = report.software | report.settings
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>hvdbench {escape(report.created)}</title><style>{_STYLE}</style>",
        f"<h1>hvdbench</h1><p>{escape(report.created)}: <code>{escape(report.command)}</code></p>",
        _summary(report),
        f'<div class="side">{_facts(report.machine)}{_facts(versions)}</div>',
        f"<p>{_LEGEND}</p><ol>",
        *(f'<li><a href="#{anchor}">{escape(text)}</a></li>' for anchor, text in links),
        "</ol>",
        *(part for number, rows in grouped for part in _section(number, rows)),
        *_targets(report.targets),
        "</html>\n",
    ]
    return "\n".join(parts)
