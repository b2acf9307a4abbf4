"""The arithmetic from the ranks' replies to a row of the table, on scripted replies."""

import io

import pytest

from hvdbench._config.runs import Target
from hvdbench._errors import JobError
from hvdbench._report.results import Role, Row, fill_ratios
from hvdbench._report.table import Table
from hvdbench._report.targets import check_target
from hvdbench._run.implementations import Implementation, Setup
from hvdbench._run.measure import Measurement, measure
from hvdbench._run.plan import Entry

pytestmark = pytest.mark.ranks(1)


def row(name, samples=(), role="hvdlib", operation="allreduce", dtype="float32", **more):
    return Row("", operation, "cpu", 4, dtype, 10**6, name, role, samples=list(samples), **more)


class ScriptedJob:
    """Like real ranks, it forgets what it had prepared when it crashes."""

    def __init__(self, crashing=None):
        self.turns, self.restarts, self.prepared, self.crashing = "", 0, set(), crashing

    def ask(self, request):
        name = request["row"][0]
        if request["step"] == "prepare":
            self.prepared.add(name)
        assert name in self.prepared
        if request["step"] != "time":
            return [{"wrong": 1}, {"wrong": 2}]
        if name == self.crashing:
            self.restarts, self.prepared = self.restarts + 1, set()
            raise JobError("crashed")
        self.turns += name
        return [{"seconds": 1.0, "extra_bytes": 5}, {"seconds": 3.0, "extra_bytes": 9}]


def measure_scripted(job, depths):
    measurements = []
    for name, depth in depths.items():
        entry = Entry(Implementation(name, "hvdlib", Setup("hvdlib"), depth=depth), "float32", 1)
        measurements.append(Measurement(row(name), entry, job))
    return measure(measurements, repeats=3, progress=lambda _: None)


def test_rows_take_turns_and_the_worst_rank_counts():
    single, many = measure_scripted(job := ScriptedJob(), {"a": 1, "b": 100})
    assert job.turns[-6:] == "ab" + "ba" + "ab"
    assert (single.samples, single.wrong, single.extra_bytes) == ([3.0] * 3, 3, 9)
    assert many.samples == [0.03] * 3


def test_a_crash_costs_the_other_rows_of_its_job_nothing():
    survivor, crashed = measure_scripted(ScriptedJob(crashing="b"), {"a": 1, "b": 1})
    assert (len(survivor.samples), crashed.status) == (3, "failed")


def test_columns():
    rows = [
        row("ours", [0.0004, 0.0005, 0.0009], extra_bytes=3 << 20, baseline="bound"),
        row("fast", [0.0001], "peer", status="wrong", wrong=7),
        row("slow", [0.001], "peer"),
        row("bound", [0.0002], Role.BASELINE),
        row("other", [0.0001], "peer", dtype="int8"),
    ]
    fill_ratios(rows)
    Table(out := io.StringIO()).rows(rows[:4])
    assert [" ".join(line.split()) for line in out.getvalue().splitlines()] == [
        "1000000 B float32 ours 500 2.00 3.00 0 50% 2.00x 40% 3.0",
        "1000000 B float32 fast 100 10.00 15.00 7 - - - -",
        "1000000 B float32 slow 1,000 1.00 1.50 0 - 1.00x - -",
        "1000000 B float32 bound 200 5.00 7.50 0 - 5.00x - -",
    ]


@pytest.mark.parametrize(
    ("operation", "factor"),
    [("allgather", 0.75), ("broadcast", 1), ("alltoall", 0.75), ("reducescatter", 0.75)],
)
def test_bus_bandwidth_is_that_of_nccl_tests(operation, factor):
    assert row("ours", [1.0], operation=operation).busbw == 10**6 * factor


@pytest.mark.parametrize(
    ("target", "outcomes"),
    [
        (Target("ours", "mpi *", speedup=2), [("mpi b", 2, True), ("mpi *", None, None)]),
        (Target("ours", "MPI *", speedup=3), [("mpi b", 2, False), ("MPI *", None, None)]),
        (Target("mpi a", "ours", slack_us=5), [("ours", 1 / 3, True)]),
        (Target("mpi a", "ours", slack_us=3), [("ours", 1 / 3, False)]),
        (Target("ours", "ours", "float32", 0.7), [("ours, float32", 0.5, False)]),
        (Target("misspelt", "ours"), [("ours", None, None)]),
    ],
)
def test_targets(target, outcomes):
    batch = [
        row("ours", [2e-6]),
        row("mpi a", [6e-6], "peer"),
        row("mpi b", [4e-6], "peer"),
        row("mpi c", [1e-6], "peer", status="wrong"),
        row("ours", [4e-6], dtype="float16"),
    ]
    found = [(each.against, each.speedup, each.met) for each in check_target(target, batch)]
    assert found == [pytest.approx(outcome) for outcome in outcomes]
