"""Runs every reproduction on the subjects in REPRODUCTION_SUBJECTS, and on the controls."""

import atexit
import dataclasses
import os
import re

import pytest

from regressions import colliding_names, drifting_names, shutdown_race, surviving_state
from regressions.control import FAULTS, run_on_control
from regressions.reproduction import RIGHT, Reproduction
from regressions.subjects import SUBJECTS, run_on_subject

pytestmark = pytest.mark.ranks(1)

CASES = [
    value
    for module in (shutdown_race, drifting_names, colliding_names, surviving_state)
    for value in vars(module).values()
    if isinstance(value, Reproduction)
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.parametrize("name", os.environ.get("REPRODUCTION_SUBJECTS", "hvdlib").split(","))
@each_case
def test_subject(case, name, tmp_path):
    assert name in SUBJECTS, f"REPRODUCTION_SUBJECTS takes {', '.join(SUBJECTS)}"
    verdict = run_on_subject(case, SUBJECTS[name], tmp_path)
    if name in case.wrong:
        assert re.match(case.wrong[name], verdict), verdict
        pytest.xfail(verdict.replace("\n", "; "))
    assert verdict == RIGHT, verdict


@each_case
def test_the_faulty_control_is_caught_for_the_stated_reason(case):
    verdict = run_on_control(case, case.fault)
    assert re.match(case.caught, verdict), verdict


@each_case
def test_the_control_passes_without_its_fault(case):
    assert run_on_control(case, None) == RIGHT


def test_every_fault_of_the_control_is_used():
    assert {case.fault for case in CASES} == set(FAULTS)


def verdict_on_hvdlib(program, folder, **changes):
    subject = dataclasses.replace(SUBJECTS["hvdlib"], **changes)
    return run_on_subject(dataclasses.replace(CASES[0], program=program), subject, folder)


def test_a_real_hang_is_reported(tmp_path):
    def program(hvd, rank):
        rank.fetch("never")

    assert verdict_on_hvdlib(program, tmp_path, patience=0.2) == "ranks 0, 1: hang"


def test_a_real_abort_is_reported(tmp_path):
    def program(hvd, rank):
        os._exit(3)

    assert verdict_on_hvdlib(program, tmp_path) == "ranks 0, 1: the job aborted"


def test_a_failure_at_exit_is_reported(tmp_path):
    def program(hvd, rank):
        atexit.register(os._exit, 3)

    assert verdict_on_hvdlib(program, tmp_path).startswith("exit status")
