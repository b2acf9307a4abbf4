"""Runs the Keras reproductions on the subjects in REPRODUCTION_SUBJECTS, and on the controls.

None of them hangs or restarts its subject, so they share ranks and import TensorFlow once.
"""

import importlib
import os
import re
from types import SimpleNamespace

import pytest

from regressions.keras_training import inexact_batch_norm, local_variables, unportable_model
from regressions.keras_training.control import FAULTS, Control
from regressions.reproduction import RIGHT, Reproduction, outcome_of, verdict_of
from saved_models.plain_process import shared_plain_process

pytestmark = pytest.mark.ranks(2, timeout=300)

CASES = [
    value
    for module in (unportable_model, local_variables, inexact_batch_norm)
    for value in vars(module).values()
    if isinstance(value, Reproduction)
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture
def run(world):
    rank = SimpleNamespace(
        number=world.rank, folder=world.tmp_path, plain_process=shared_plain_process()
    )
    return lambda case, hvd: verdict_of(world.gather(outcome_of(case.program, hvd, rank)))


@pytest.fixture(params=os.environ.get("REPRODUCTION_SUBJECTS", "hvdlib").split(","))
def subject(request, world):
    name = request.param
    assert name in ("hvdlib", "horovod"), "REPRODUCTION_SUBJECTS takes hvdlib, horovod"
    tensorflow = importlib.import_module(f"{name}.tensorflow")
    keras = importlib.import_module(f"{name}.tensorflow.keras")
    # Horovod can start again only where mpi4py owns MPI.
    keras.init(world.comm if name == "horovod" else None)
    yield SimpleNamespace(
        name=name,
        DistributedOptimizer=keras.DistributedOptimizer,
        BroadcastGlobalVariablesCallback=keras.callbacks.BroadcastGlobalVariablesCallback,
        SyncBatchNormalization=tensorflow.SyncBatchNormalization,
    )
    keras.shutdown()


@each_case
def test_subject(case, subject, run):
    verdict = run(case, subject)
    if subject.name in case.wrong:
        assert re.match(case.wrong[subject.name], verdict), verdict
        pytest.xfail(verdict.replace("\n", "; "))
    assert verdict == RIGHT, verdict


@each_case
def test_the_faulty_control_is_caught_for_the_stated_reason(case, run, world):
    verdict = run(case, Control(world.gather, world.size, case.fault))
    assert re.match(case.caught, verdict), verdict


@each_case
def test_the_control_passes_without_its_fault(case, run, world):
    verdict = run(case, Control(world.gather, world.size, None))
    assert verdict == RIGHT, verdict


def test_every_fault_of_the_control_is_used():
    assert {case.fault for case in CASES} == set(FAULTS)
