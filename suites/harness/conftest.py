"""These tests write small suites, run pytest on them as a user would, and read the reports."""

import contextlib
import os
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from _hvdbase.launchers import OPEN_MPI_DEFAULTS
from jobs.job import Jobs, tool

PATIENCE = 100
# Every rank loads these anew, so they are on only where a test names them.
OTHER_PLUGINS = {plugin.name for plugin in entry_points(group="pytest11")} - {"hvdtest"}
OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}


def pytest_configure(config):
    config.pluginmanager.import_plugin("pytester")


@dataclass
class Result:
    """One test in the JUnit file."""

    outcome: str
    message: str
    text: str
    output: str
    seconds: float


@dataclass
class Run:
    status: int
    out: str
    tests: dict

    @property
    def outcomes(self):
        return {name: result.outcome for name, result in self.tests.items()}

    def __getitem__(self, name):
        return self.tests[name]


def read_junit(path):
    tests = {}
    for case in ET.parse(path).iter("testcase") if path.exists() else ():
        if (name := case.get("name")) is None:  # What pytest writes for an interrupted test.
            continue
        verdicts = [child for child in case if child.tag in OUTCOMES]
        outcomes = [
            "xfailed" if child.get("type") == "pytest.xfail" else OUTCOMES[child.tag]
            for child in verdicts
        ]
        assert name not in tests, f"{name} has two results"
        tests[name] = Result(
            outcome="+".join(outcomes) or "passed",
            message="\n".join(child.get("message", "") for child in verdicts),
            text="\n".join(child.text or "" for child in verdicts),
            output=case.findtext("system-out", "") + case.findtext("system-err", ""),
            seconds=float(case.get("time", 0)),
        )
    return tests


class Project:
    """A folder of tests. `np` runs pytest under `mpirun -np`; without it pytest runs plainly."""

    def __init__(self, pytester, launch):
        self.pytester = pytester
        self.path = pytester.path
        self.junit = self.path / "report.xml"
        self.launch = launch

    def write(self, source=None, **files):
        self.pytester.makepyfile(**({"test_it": source} if source else {}), **files)

    def command(self, *args, np=None, python=("-m", "pytest"), plugins=()):
        self.junit.unlink(missing_ok=True)
        report = [f"--junitxml={self.junit}", "-ojunit_logging=all", "--color=no"]
        report += [f"-pno:{name}" for name in sorted(OTHER_PLUGINS - set(plugins))]
        command = [sys.executable, *python, f"--basetemp={self.path / 'tmp'}", *report, *args]
        return [self.mpirun, "-np", str(np), *command] if np else command

    @property
    def mpirun(self):
        return tool("mpirun")

    def run(self, *args, **options):
        return self.execute(self.command(*args, **options))

    def execute(self, command):
        result = self.pytester.run(*command, timeout=PATIENCE, stdin=subprocess.DEVNULL)
        return Run(result.ret, f"{result.stdout}\n{result.stderr}", read_junit(self.junit))

    def start(self, command, env=os.environ, **options):
        """An `env` leaves out the identity that Open MPI 4 gives a lone process."""
        options |= {"stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        return self.launch.command(command, env, piped=True, **options).process

    def finish(self, process):
        out, _ = process.communicate(timeout=PATIENCE)
        return Run(process.returncode, out, read_junit(self.junit))

    def lines(self, name):
        return (self.path / name).read_text().splitlines()

    def processes(self):
        """The live processes of this project's runs: all of them work in its folder."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() == self.path and int(entry.name) != os.getpid():
                    found.append(int(entry.name))
        return found

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE / 2
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.02)


@pytest.fixture
def project(pytester, monkeypatch):
    for name, value in OPEN_MPI_DEFAULTS.items():
        monkeypatch.setenv(name, value)
    # Where these are set, pytest itself repeats each whole error in its short summary.
    for name in ("CI", "BUILD_NUMBER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("COLUMNS", "200")
    pytester.makeini("[pytest]\nfilterwarnings = ignore::pytest.PytestAssertRewriteWarning")
    with Jobs(pytester.path) as launch:
        yield (project := Project(pytester, launch))
    project.wait_until(lambda: not project.processes())


@pytest.fixture(params=[None, 3], ids=["plain", "mpirun"])
def np(request):
    """Both ways to run: plain pytest, and `mpirun -np 3 pytest`."""
    return request.param


@pytest.fixture(params=["--ranks", "mpirun"])
def on_two(request, project):
    """Runs a suite that does not know hvdtest on two ranks, in each way."""

    def run(*args, **options):
        if request.param == "mpirun":
            return project.run(*args, np=2, **options)
        return project.run("--ranks", "2", *args, **options)

    run.replaces_ranks = request.param == "--ranks"
    return run
