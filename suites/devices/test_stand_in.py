"""The `simulated_gpus` fixture and its driver, without hvdlib."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from devices import runtime
from hvdtest import Gpu
from hvdtest._sim.gpus import SOURCE
from jobs.job import clean_environment

pytestmark = pytest.mark.ranks(1)
INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")


@pytest.mark.ranks(2)
def test_contexts_made_through_ctypes_are_recorded_by_rank(simulated_gpus, show, world):
    simulated_gpus.install(4, allowed=[1, 2, 3])
    show("2,0")
    assert runtime.device_count() == 2
    assert simulated_gpus.touched() == [[], []]
    for index in range(world.rank + 1):
        runtime.set_device(index)
    assert runtime.current_device() == world.rank
    assert simulated_gpus.touched() == [[3], [1, 3]]


def test_it_works_through_cuda_bindings(simulated_gpus, show):
    from cuda.bindings import driver

    def ok(answer):
        assert answer[0] == driver.CUresult.CUDA_SUCCESS
        return answer[-1]

    simulated_gpus.install(3)
    show("2,1")
    assert driver.cuDeviceGetCount()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    ok(driver.cuInit(0))
    assert ok(driver.cuDeviceGetCount()) == 2
    assert driver.cuDeviceGet(2)[0] == driver.CUresult.CUDA_ERROR_INVALID_DEVICE
    first, second = ok(driver.cuDeviceGet(0)), ok(driver.cuDeviceGet(1))
    digits = simulated_gpus.uuid(2).removeprefix("GPU-").replace("-", "")
    assert bytes(ok(driver.cuDeviceGetUuid(first)).bytes).hex() == digits
    assert ok(driver.cuDeviceGetName(64, second)).startswith(b"Simulated GPU 1\0")
    assert simulated_gpus.touched() == [[]]

    ok(driver.cuCtxSetCurrent(ok(driver.cuDevicePrimaryCtxRetain(first))))
    assert [ok(driver.cuDevicePrimaryCtxGetState(d)) for d in (first, second)] == [1, 0]
    context = ok(driver.cuCtxCreate(None, 0, second))
    assert int(ok(driver.cuCtxGetDevice())) == 1
    ok(driver.cuCtxDestroy(context))
    assert int(ok(driver.cuCtxGetDevice())) == 0
    ok(driver.cuDevicePrimaryCtxRelease(first))
    assert driver.cuCtxGetDevice()[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT
    assert simulated_gpus.touched() == [[1, 2]]
    with pytest.raises(RuntimeError, match="cuMemAlloc"):
        driver.cuMemAlloc(8)


def test_cuinit_freezes_the_variable_until_the_next_install(simulated_gpus, show):
    simulated_gpus.install(3)
    assert not simulated_gpus.initialized
    runtime.set_device(1)
    show("0")
    assert (simulated_gpus.initialized, runtime.device_count()) == (True, 3)
    simulated_gpus.install(3)
    assert (simulated_gpus.initialized, runtime.device_count()) == (False, 1)
    assert simulated_gpus.touched() == [[]]


def test_a_child_has_the_same_gpus_and_its_contexts_count(simulated_gpus):
    simulated_gpus.install(2)
    program = "from devices import runtime; runtime.set_device(1)"
    subprocess.run([sys.executable, "-c", program], env=clean_environment(), check=True)
    assert not simulated_gpus.initialized
    assert simulated_gpus.touched() == [[1]]


def test_a_process_sees_one_mig_instance_and_nothing_else(simulated_gpus, show):
    simulated_gpus.install([Gpu(), Gpu(instances=2)])
    assert runtime.device_count() == 1
    runtime.set_device(0)
    assert simulated_gpus.touched() == [[(1, 0)]]


@pytest.mark.parametrize(
    ("gpus", "allowed", "message"),
    [
        (65, None, "the number of GPUs is 65, not an integer from 0 to 64"),
        (2.0, None, "the number of GPUs is 2.0"),
        ([0, 1], None, "a count or a list of up to 64 hvdtest.Gpu"),
        (2, [2], "an allowed GPU is 2, not an integer from 0 to 1"),
    ],
)
def test_a_bad_layout_is_refused(simulated_gpus, gpus, allowed, message):
    with pytest.raises(ValueError, match=message):
        simulated_gpus.install(gpus, allowed=allowed)


@pytest.mark.ranks(2)
def test_other_tests_never_meet_the_stand_in(request):
    with pytest.raises((OSError, AttributeError)):
        _ = ctypes.CDLL("libcuda.so.1").hvdtest_reset
    with pytest.raises(RuntimeError, match="getfixturevalue"):
        request.getfixturevalue("simulated_gpus")


@pytest.mark.parametrize(
    ("compiler", "outcome"), [("", "1 passed"), ("no-such-cc", "needs a C compiler")]
)
def test_a_project_without_hvdlib_can_use_it(tmp_path, compiler, outcome):
    (tmp_path / "conftest.py").write_text("import sys; sys.modules['hvdlib'] = None")
    (tmp_path / "test_it.py").write_text(
        "import ctypes\n"
        "def test_it(simulated_gpus):\n"
        "    simulated_gpus.install(1)\n"
        "    assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0\n"
    )
    command = [sys.executable, "-m", "pytest", "-pno:xdist", "-pno:hypothesispytest"]
    env = clean_environment(CC=compiler, CUDA_VISIBLE_DEVICES="")  # the user's own is hidden
    done = subprocess.run(
        [*command, "--basetemp=tmp"], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert outcome in done.stdout


@pytest.mark.skipif(not (INCLUDE / "cuda.h").exists(), reason="needs cuda.h in $CUDA_HOME")
def test_its_declarations_agree_with_the_real_header():
    def complaints(source):
        # The second macro declares every version of a function, not only the latest.
        real = ["-D_GNU_SOURCE=", "-D__CUDA_API_VERSION_INTERNAL", "-include", INCLUDE / "cuda.h"]
        command = ["cc", "-fsyntax-only", "-Wall", "-Wmissing-prototypes", *real, "-xc", "-"]
        return subprocess.run(command, input=source, capture_output=True, text=True).stderr

    source = "void hvdtest_reset(void); int hvdtest_initialized(void);\n"
    source += "int hvdtest_context_references(void);\n"
    source += SOURCE.read_text()
    assert complaints(source) == ""
    assert "conflicting types" in complaints(source.replace("int ordinal", "long ordinal"))
