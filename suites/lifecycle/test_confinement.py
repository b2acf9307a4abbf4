"""The shm backend with few privileges, and which of its paths then moves a large tensor."""

import ctypes
import errno
import os
import platform
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from _hvdbase.syscalls import pidfd_open
from jobs.inside_rank import caught, path_taken, prctl
from jobs.job import assert_lost, tool

pytestmark = pytest.mark.ranks(1)

NOBODY = 65534
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 4, 22, 38
PIDFD_CALLS = [424, 434, 438]
PROCESS_VM_CALLS = {"x86_64": [310, 311], "aarch64": [270, 271]}.get(platform.machine())


def run_confined(launch, confine, **options):
    """Checks a sum and the loss of a rank. Returns the path that ran, and what `confine` gave."""

    def program(rank):
        evidence = confine(rank)
        hvdlib.init()
        total = hvdlib.allreduce(np.full(1 << 21, 1.25 + rank, "float32"), op=hvdlib.Sum)
        path = path_taken(1.25, 2.25, 3.25, 6.75)
        rows = hvdlib.allgather(np.full(1 << 18, rank, "int32"))
        assert np.array_equal(rows, np.arange(3).repeat(1 << 18))
        hvdlib.barrier()
        if rank == 2:
            os._exit(0)  # the first process of a PID namespace cannot signal itself
        return path, evidence, float(total.min()), float(total.max()), caught(hvdlib.barrier)

    results = launch(program, 3, "plain", **{"pull_threshold": "1MiB"} | options).succeed()
    for _, _, least, most, error in results[:2]:
        assert (least, most) == (6.75, 6.75)
        assert_lost(error, 2, "without shutting down")
    assert results[0][0] == results[1][0]
    return results[0][0], [result[1] for result in results[:2]]


@pytest.fixture(scope="module")
def best_path():
    """Whether this host lets a process read the memory of one that is not its descendant."""
    environment = os.environ | {"HVDLIB_PULL_THRESHOLD": "1MiB"}
    info = subprocess.check_output([tool("hvdlib"), "info"], env=environment, text=True)
    (line,) = [line for line in info.splitlines() if "process_vm_readv" in line]
    return "staged" if "unavailable" in line else "cma"


def test_large_tensors_are_pulled_where_the_host_allows(launch, best_path):
    assert run_confined(launch, lambda _: None)[0] == best_path


@pytest.mark.parametrize("threshold", [0, "9MiB"])
def test_the_threshold_chooses_the_staged_path(launch, threshold):
    assert run_confined(launch, lambda _: None, pull_threshold=threshold)[0] == "staged"


@pytest.mark.parametrize("users", ["one", "one, not dumpable", "three"])
def test_without_root(launch, best_path, users):
    if os.geteuid() != 0:
        pytest.skip("needs root in order to change user; all other tests now run without it")
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    restricted = scope.exists() and scope.read_text().strip() != "0"

    def confine(rank):
        os.chmod(".", 0o777)
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY - rank if users == "three" else NOBODY)
        prctl(PR_SET_DUMPABLE, int(users != "one, not dumpable"))
        return os.geteuid()

    path, user_ids = run_confined(launch, confine)
    assert 0 not in user_ids
    assert path == (best_path if users == "one" and not restricted else "staged")


@pytest.mark.parametrize("inside", [{0, 1, 2}, {1}], ids=["all", "one"])
def test_in_separate_pid_namespaces(launch, inside):
    unshare = [tool("unshare"), "--pid", "--fork", "--kill-child"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"cannot make a PID namespace: {trial.stderr.strip()}")
    path, pids = run_confined(
        launch, lambda _: os.getpid(), wrap=lambda rank: unshare if rank in inside else []
    )
    assert [pid == 1 for pid in pids] == [0 in inside, True]
    assert path == "staged"


@pytest.mark.skipif(PROCESS_VM_CALLS is None, reason="system call numbers unknown here")
@pytest.mark.parametrize(
    ("confined", "answer"),
    [({0, 1, 2}, errno.EPERM), ({1}, errno.ENOSYS)],
    ids=["all-EPERM", "one-ENOSYS"],
)
def test_with_process_vm_readv_and_pidfd_refused(launch, confined, answer):
    def instruction(code, operand, skip_if_true=0, skip_if_false=0):
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)

    load_call_number, if_equal, give = 0x20, 0x15, 0x06
    refuse, allow = 0x00050000 | answer, 0x7FFF0000
    rules = instruction(load_call_number, 0)
    for call in PROCESS_VM_CALLS + PIDFD_CALLS:
        rules += instruction(if_equal, call, skip_if_false=1) + instruction(give, refuse)
    rules += instruction(give, allow)

    def confine(rank):
        if rank in confined:
            code = ctypes.create_string_buffer(rules)
            prctl(PR_SET_NO_NEW_PRIVS, 1)
            bpf = struct.pack("HP", len(rules) // 8, ctypes.addressof(code))
            prctl(PR_SET_SECCOMP, 2, bpf)
        ctypes.set_errno(0)
        ctypes.CDLL(None, use_errno=True).process_vm_readv(os.getpid(), None, 0, None, 0, 0)
        return ctypes.get_errno(), getattr(caught(pidfd_open, os.getpid()), "errno", 0)

    path, refusals = run_confined(launch, confine)
    assert refusals[1] == (answer, answer)
    assert path == "staged"


def test_in_a_python_that_lacks_the_newer_system_calls(launch, best_path):
    """conda builds Python against a C library that has no memfd_create."""

    def confine(rank):
        for name in ("memfd_create", "pidfd_open"):
            vars(os).pop(name, None)

    assert run_confined(launch, confine)[0] == best_path
