"""hvdlib's list of GPUs, and the stand-in driver's rules, against the real driver."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from hvdlib._cuda import driver
from hvdlib._cuda.visible import current_view
from hvdtest._sim.gpus import LIBRARY, driver_environment

pytestmark = [pytest.mark.ranks(1), pytest.mark.gpu]

# {first} and {last} are UUIDs, and {count} is the first index that is too large.
VALUES = [
    *(None, "", " ", "0", "-1", "NoDevFiles", "none", "all", "{count}"),
    *(" 0", "0 ", "0,", ",0", "00", "+0", "0x", "0.5", "1,0", " 1, 0"),
    *("0,0", "0,-1,0", "0,{count}", "{count},0", "0,x,1", "0,{count},0"),
    *("{first}", "{first:.12}", "{first:.5}", "GPU-", "gpu-", "MIG-", " {first}", "{first} "),
    *("{first}0", "{upper}", "{bare}", "{last},{first}", "{first},{first:.12}"),
    *("{first},GPU-0123abcd", "GPU-0123abcd,{first}", "0,{first}", "{first},0"),
]


def ask(path, **variables):
    """What a new process gets from that driver: the UUIDs, or the status of its refusal."""
    given = os.environ | {"CUDA_VISIBLE_DEVICES": None, "CUDA_DEVICE_ORDER": None} | variables
    environment = {name: value for name, value in given.items() if value is not None}
    command = [sys.executable, "-I", "-S", driver.__file__, path]
    output = subprocess.check_output(command, env=environment, text=True, timeout=60)
    answer = json.loads(output.splitlines()[-1])
    return answer.get("status") or [uuid for uuid, _ in answer["gpus"]]


@pytest.fixture(scope="module")
def uuids():
    if not (view := current_view()).gpus:
        pytest.skip(view.why_none)
    return ask("libcuda.so.1")


def filled(value, uuids):
    first = uuids[0]
    spellings = {"upper": first.upper(), "bare": first[:4] + first[4:].replace("-", "")}
    return value and value.format(first=first, last=uuids[-1], count=len(uuids), **spellings)


@pytest.fixture(scope="module")
def stand_in(uuids, tmp_path_factory):
    """Asks the stand-in, which is given this machine's GPUs."""
    if any(uuid.startswith("MIG-") for uuid in uuids):
        pytest.skip("a process sees only one MIG instance, so the machine cannot be copied")
    folder = tmp_path_factory.mktemp("stand-in")
    driver_environment(folder, {})
    by_bus = ask("libcuda.so.1", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    gpus = ";".join(f"{n} {len(uuids) - uuids.index(uuid)} {uuid}" for n, uuid in enumerate(by_bus))
    return lambda **more: ask(folder / LIBRARY, CUDA_SIMULATED_GPUS=gpus, **more)


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_the_stand_in_reads_the_list_as_the_driver_does(uuids, stand_in, value):
    variable = {"CUDA_VISIBLE_DEVICES": filled(value, uuids)}
    assert stand_in(**variable) == ask("libcuda.so.1", **variable)


@pytest.mark.parametrize("order", ["FASTEST_FIRST", "PCI_BUS_ID", "pci_bus_id", "PCI", ""])
def test_the_stand_in_reads_the_order_as_the_driver_does(stand_in, order):
    assert stand_in(CUDA_DEVICE_ORDER=order) == ask("libcuda.so.1", CUDA_DEVICE_ORDER=order)


@pytest.mark.skipif(find_spec("cupy") is None, reason="CuPy is not installed")
@pytest.mark.parametrize("value", ["", "0", "-1", "0,0", "0,{count}", "{last:.12}"], ids=repr)
def test_hvdlib_sees_what_cupy_will_and_leaves_the_list_changeable(launch, uuids, value):
    value = filled(value, uuids)

    def program(_):
        import hvdlib
        from hvdlib._cuda.visible import indices_in_use
        from hvdlib._devices.for_cupy import _count_gpus

        hvdlib.init()
        assert hvdlib.local_device() == 0
        os.environ["CUDA_VISIBLE_DEVICES"] = value
        foreseen = current_view().uuids
        assert not driver.Driver().is_initialised()
        assert _count_gpus() == len(foreseen)
        assert indices_in_use() == []
        assert hvdlib.pin_device() == (0 if foreseen else None)
        assert current_view().uuids == foreseen
        return foreseen

    expected = ask("libcuda.so.1", CUDA_VISIBLE_DEVICES=value)
    [seen] = launch(program, 1, "alone").succeed()
    assert seen == (expected if isinstance(expected, list) else [])
