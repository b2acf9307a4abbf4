"""What one process sees, and what asking leaves untouched."""

import os
import subprocess
import sys
import warnings

import pytest

import hvdlib
from devices import runtime
from hvdlib._cuda import visible
from hvdtest import Gpu, SimulatedGpus

pytestmark = [pytest.mark.ranks(1), pytest.mark.filterwarnings("error::RuntimeWarning")]
uuid = SimulatedGpus.uuid


@pytest.mark.parametrize(
    ("value", "numbers"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),  # Slurm's, for a job without GPUs
        ("2,0", [2, 0]),
        (" 3, 1 ,2", [3, 1, 2]),
        ("1,", [1]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,2", [1]),
        ("1,x,2", [1]),
        (f"{uuid(2)},{uuid(0)}", [2, 0]),
        (f"{uuid(3)[:12]},{uuid(1)[:8]}", [3, 1]),
        (f"{uuid(3)},{uuid(9)},{uuid(1)}", [3]),
        ("GPU-", []),
        (f"{uuid(1)} ,{uuid(2)}0", [1, 2]),
        (uuid(1).upper(), [1]),
        ("GPU-" + uuid(1)[4:].replace("-", ""), [1]),
    ],
)
def test_the_variable_means_what_the_driver_says(gpus, show, value, numbers):
    gpus.install(4)
    show(value)
    hvdlib.init()
    assert visible.current_view().uuids == list(map(uuid, numbers))
    assert hvdlib.local_device() == (0 if numbers else None)
    assert not gpus.initialized
    assert hvdlib.pin_device() == hvdlib.local_device()
    assert gpus.touched() == [numbers[:1]]


@pytest.mark.parametrize(("order", "number"), [(None, 1), ("FASTEST_FIRST", 1), ("PCI_BUS_ID", 0)])
def test_the_device_order_is_followed(gpus, show, monkeypatch, order, number):
    gpus.install([Gpu(speed=1), Gpu(speed=2)])
    show("0")
    if order:
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert visible.current_view().uuids == [uuid(number)]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("CUDA_VISIBLE_DEVICES", "1,0,1"),
        ("CUDA_VISIBLE_DEVICES", f"{uuid(0)},{uuid(0)[:10]}"),
        ("CUDA_DEVICE_ORDER", "PCI"),
    ],
)
def test_a_value_that_the_driver_refuses_is_named(gpus, monkeypatch, variable, value):
    gpus.install(2)
    monkeypatch.setenv(variable, value)
    hvdlib.init()
    for call in (hvdlib.local_device, hvdlib.pin_device):
        with pytest.warns(RuntimeWarning, match=f"INVALID_DEVICE, with {variable}='{value}'") as w:
            assert call() is None
        assert w[0].filename == __file__


def test_once_cuda_is_initialised_the_variable_no_longer_counts(gpus, show):
    gpus.install(4)
    show("2,3")
    runtime.device_count()
    show("")
    hvdlib.init()
    assert visible.current_view().uuids == [uuid(2), uuid(3)]
    assert hvdlib.pin_device() == 0
    assert gpus.touched() == [[2]]


@pytest.fixture
def children():
    visible._ask_child.cache_clear()
    started, start = [], subprocess.Popen

    def record(command, **options):
        started.append(command)
        return start(command, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "Popen", record)
        yield started


def test_the_driver_is_asked_once_for_each_value(gpus, show, children):
    gpus.install(2)
    hvdlib.init()
    assert not children  # a job of one has nobody to tell
    for value in ("0", "1", "0", "1", ""):
        show(value)
        hvdlib.local_device()
    assert len(children) == 2


@pytest.mark.ranks(2)
def test_without_a_driver_no_child_is_started(children, start):
    if visible._load() is not None:
        pytest.skip("this machine has a CUDA driver")
    start()
    assert hvdlib.local_device() is None
    assert hvdlib.pin_device() is None
    assert not children


def test_the_child_asks_the_driver_that_the_process_has_loaded(gpus, monkeypatch):
    gpus.install(3)
    visible._ask_child.cache_clear()
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert visible.current_view().uuids == [uuid(0), uuid(1), uuid(2)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("kill -SEGV $$", "was killed by signal 11"),
        ("echo no luck >&2; exit 1", r"failed \(no luck\)"),
        ("exec sleep 100", "gave no answer within 0.1 s"),
        (None, "did not start"),
    ],
)
def test_a_broken_driver_stops_only_those_who_need_it(gpus, monkeypatch, tmp_path, script, reason):
    gpus.install(2)
    visible._ask_child.cache_clear()
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o700)
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        patch.setattr(sys, "executable", os.fspath(tmp_path / "python"))
        if "within" in reason:
            patch.setattr(visible, "_PATIENCE", 0.1)
        hvdlib.init()
        assert hvdlib.allgather_object(hvdlib.rank()) == [0, 1]
        with pytest.raises(hvdlib.DeviceError, match=f"cannot list the GPUs: .* {reason}"):
            hvdlib.local_device()
    assert hvdlib.local_device() == hvdlib.rank()


@pytest.mark.parametrize("call", [hvdlib.local_device, hvdlib.pin_device])
def test_init_comes_first(gpus, call):
    with pytest.raises(ValueError, match="init"):
        call()
