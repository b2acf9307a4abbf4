"""A generated suite passes in both of our modes exactly if it does on every rank without hvdtest.

TEST_SEED and TEST_SUITES choose other suites, and more: that many seeds, from that one on.
"""

import json
import os
import subprocess
from dataclasses import dataclass

import pytest

from harness.generated_suites import FEATURES, PIECES, generate

pytestmark = pytest.mark.ranks(1, timeout=400)

USUAL_SEEDS = [109, 141, 185, 224, 250, 267, 274, 287, 373, 381, 416, 535, 539, 585, 634]
FIRST, COUNT = os.environ.get("TEST_SEED"), os.environ.get("TEST_SUITES")
SEEDS = range(int(FIRST or 0), int(FIRST or 0) + int(COUNT or 1)) if FIRST or COUNT else USUAL_SEEDS

# Seconds that stand for "for ever", once all ranks have reached a planted deadlock.
HANG = 1
# Our limit where a deadlock is planted. A correct test may wait 3 s for a peer's next test.
SHORT_TIMEOUT = 6

# It exits with 0, or the launcher might end the other ranks before they have a status.
RECORDER = """
    import json, sys
    import pytest
    from mpi4py import MPI

    def record(*event):
        with open(f"events-{MPI.COMM_WORLD.rank}", "a") as file:
            file.write(json.dumps(event) + "\\n")

    class Recorder:
        def pytest_runtest_logstart(self, nodeid):
            record("started", nodeid.split("::")[-1])

        def pytest_runtest_logreport(self, report):
            if report.failed:
                record("failed", report.nodeid.split("::")[-1])

    record("status", int(pytest.main(sys.argv[1:], plugins=[Recorder()])))
"""


@dataclass
class Reference:
    """How a suite ends without hvdtest. The lists have an entry for each rank."""

    ending: str
    started: list
    failed: list
    called: dict
    out: str
    bug: str | None

    def key(self, name):
        """An id that only some ranks have may be reported under any id of its function."""
        name = name.partition("@rank")[0]  # Ranks that run it at different times report apart.
        return name if all(name in names for names in self.started) else function(name)

    def keys(self, *groups):
        return {self.key(name) for names in groups for name in names}


def function(name):
    return name.partition("[")[0]


def take_calls(project):
    """The tests whose bodies each process has run, in order, as the suite itself noted them."""
    calls = {}
    for path in sorted(project.path.glob("called-*")):
        calls[path.name] = project.lines(path.name)
        path.unlink()
    return calls


def run_reference(project, suite):
    def events(kind):
        paths = [project.path / f"events-{rank}" for rank in range(suite.size)]
        # What follows the last newline is still being written.
        logs = [path.read_text().split("\n")[:-1] if path.exists() else [] for path in paths]
        return [[value for what, value in map(json.loads, log) if what == kind] for log in logs]

    def stuck():
        return all("test_stuck" in names for names in events("started"))

    project.write(recorder=RECORDER)
    # The ranks would race to write one JUnit file, and to make one cache.
    options = ["-pno:hvdtest", "-pno:cacheprovider", "--junitxml="]
    process = project.start(project.command(*options, np=suite.size, python=["recorder.py"]))
    try:
        project.wait_until(lambda: process.poll() is not None or stuck())
        out, _ = process.communicate(timeout=HANG)
        ending = "pass" if events("status") == [[0]] * suite.size else "fail"
        if not all(events("status")):
            ending = "crash"
    except (AssertionError, subprocess.TimeoutExpired):
        as_planted = stuck() and any(names[-1] == "test_stuck" for names in events("started"))
        ending = "hang" if as_planted else "hang where none was planted"
        process.terminate()
        out = project.finish(process).out
        project.wait_until(lambda: not project.processes())
    return Reference(
        ending, events("started"), events("failed"), take_calls(project), out, suite.bug
    )


def disagreements(reference, run, called):
    if (run.status == 0) != (reference.ending == "pass"):
        yield f"the status is {run.status}, but the reference's ending is '{reference.ending}'"
    failed = reference.keys(
        name
        for name, outcome in run.outcomes.items()
        if "failed" in outcome.split("+") or "error" in outcome
    )
    if reference.ending == "hang":  # Other tests may go down with the blocked ranks.
        if "test_stuck" not in failed:
            yield "test_stuck did not fail"
        return
    expected = reference.keys(*reference.failed)
    if failed != expected:
        yield f"{sorted(failed)} failed, instead of {sorted(expected)}"
    if missing := reference.keys(*reference.started) - reference.keys(run.tests):
        yield f"{sorted(missing)} are not in the report"
    for process in sorted({*called, *reference.called}):
        ours, theirs = called.get(process, []), reference.called.get(process, [])
        if reference.bug == "set-up fails":  # A rank that hears of it in time leaves the body out.
            ours, theirs = ([n for n in names if n != "test_broken"] for names in (ours, theirs))
        if ours != theirs:
            yield f"{process} has {sorted({*ours} ^ {*theirs}) or ours}, unlike the reference"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_suite_ends_as_without_the_plugin(project, seed):
    suite = generate(seed)
    for name, text in suite.files.items():
        (project.path / name).parent.mkdir(exist_ok=True)
        (project.path / name).write_text(text)

    reference = run_reference(project, suite)
    mistake = f"the generator is wrong\n{suite}\n{reference.out}"
    assert reference.ending == suite.ending, mistake
    if suite.ending != "hang":
        assert {function(n) for names in reference.failed for n in names} == suite.broken, mistake

    limit = f"--ranks-timeout={SHORT_TIMEOUT if suite.ending == 'hang' else 30}"
    problems = []
    for mode, options, np in (
        ("mpirun", [], suite.size),
        ("--ranks", [f"--ranks={suite.size}"], None),
    ):
        try:
            run = project.run(limit, *options, np=np)
        except (AssertionError, project.pytester.TimeoutExpired) as error:
            pytest.fail(f"{mode}: no usable report: {error}\n{suite}")
        problems += [
            f"{mode}: {text}" for text in disagreements(reference, run, take_calls(project))
        ]
    assert not problems, "\n".join([*problems, str(suite)])


def test_the_usual_seeds_cover_every_feature():
    suites = [generate(seed) for seed in USUAL_SEEDS]
    assert {suite.size for suite in suites} == {2, 3}
    # A deadlock hides what comes after it, and any bug hides a wrong status.
    seen = [{suite.bug} if suite.ending == "hang" else suite.features for suite in suites]
    assert set().union(*seen) == FEATURES
    assert set().union(*(suite.pieces for suite in suites if not suite.bug)) == set(PIECES)
