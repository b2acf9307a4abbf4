"""Runs the GPU reproductions on hvdlib and on the controls. Horovod has no `pin_device`."""

import re
from types import SimpleNamespace

import pytest

import hvdlib.tensorflow
from devices.frameworks.simulation import simulated_tensorflow
from regressions.gpu_mapping import wrong_gpu
from regressions.gpu_mapping.control import FAULTS, Control
from regressions.reproduction import RIGHT, Reproduction, outcome_of, verdict_of

pytestmark = pytest.mark.ranks(2, timeout=300)

CASES = [value for value in vars(wrong_gpu).values() if isinstance(value, Reproduction)]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture
def run(world, simulated_gpus, monkeypatch):
    simulated_gpus.install(2)
    rank = SimpleNamespace(
        number=world.rank,
        setenv=monkeypatch.setenv,
        touched=lambda: simulated_gpus.touched()[world.rank],
    )
    with simulated_tensorflow():
        yield lambda case, hvd: verdict_of(world.gather(outcome_of(case.program, hvd, rank)))
    hvdlib.shutdown()


@each_case
def test_subject(case, run):
    verdict = run(case, hvdlib.tensorflow)
    assert verdict == RIGHT, verdict


@each_case
def test_the_faulty_control_is_caught_for_the_stated_reason(case, run, world):
    verdict = run(case, Control(world.rank, case.fault))
    assert re.match(case.caught, verdict), verdict


@each_case
def test_the_control_passes_without_its_fault(case, run, world):
    verdict = run(case, Control(world.rank, None))
    assert verdict == RIGHT, verdict


@pytest.mark.ranks(1)
def test_every_fault_of_the_control_is_used():
    assert {case.fault for case in CASES} == set(FAULTS)
