"""Which job `init` joins."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hvdlib
from hvdlib._launcher.processes.environment import Master
from jobs.inside_rank import PATIENCE, caught, fetch, post, until
from jobs.job import EACH_LAUNCHER, MPI_LAUNCHERS

pytestmark = pytest.mark.ranks(1)


def test_without_a_launcher_the_job_is_rank_0_of_1_and_needs_no_mpi(launch):
    def program(_):
        seen = []
        for _ in range(2):
            hvdlib.init(process_sets=[])
            place = hvdlib.rank(), hvdlib.size(), hvdlib.local_rank(), hvdlib.local_size()
            seen.append((place, hvdlib.allreduce(np.array([4.0])).item(), hvdlib.mpi_enabled()))
            hvdlib.shutdown()
        return seen, "mpi4py" in sys.modules, "libmpi" in Path("/proc/self/maps").read_text()

    assert launch(program, 1, "alone").succeed() == [([((0, 1, 0, 1), 4, False)] * 2, False, False)]


def test_importing_never_initialises_mpi(launch):
    def program(_):
        import hvdlib._cli
        import hvdlib._core.harness_api

        hvdlib.mpi_built()
        hvdlib.ProcessSet([0])
        return "mpi4py.MPI" in sys.modules

    assert launch(program, 2, "mpirun-mpi").succeed() == [False, False]


@pytest.mark.parametrize("via", EACH_LAUNCHER)
def test_rank_lists_make_separate_jobs_in_the_order_given(launch, via):
    def program(rank):
        hvdlib.init(comm=[1] if rank == 1 else np.array([2, 0]))
        part = hvdlib.rank(), hvdlib.allgather_object(rank)
        hvdlib.shutdown()
        refused = [caught(hvdlib.init, comm) for comm in ([0, 1, 2, 3], [rank, rank], [0.5], 7)]
        refused.append(caught(hvdlib.init, [(rank + 1) % 3]))
        hvdlib.init()
        return part, hvdlib.size(), refused

    results = launch(program, 3, via).succeed()
    assert [part for part, _, _ in results] == [(1, [2, 0]), (0, [1]), (0, [2, 0])]
    for _, size, refused in results:
        assert size == 3
        assert [(type(e), "comm" in str(e)) for e in refused] == [(ValueError, True)] * 5


@pytest.mark.parametrize("via", MPI_LAUNCHERS)
def test_a_communicator_makes_a_job_and_stays_the_users(launch, via):
    def program(rank):
        from mpi4py import MPI

        seen = []
        for _ in range(2):
            part = MPI.COMM_WORLD.Split(color=rank % 2, key=-rank)
            own_message = part.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
            hvdlib.init(comm=part)
            hvdlib.barrier()
            part.send("mine", part.rank)
            seen.append(own_message.wait())
            part.Free()
            seen.append(hvdlib.allgather_object(rank))
            hvdlib.shutdown()
        return seen, type(caught(hvdlib.init, MPI.COMM_NULL))

    expected = [(["mine", ranks] * 2, ValueError) for ranks in ([2, 0], [1], [2, 0])]
    assert launch(program, 3, via).succeed() == expected


@pytest.mark.parametrize("given", ["nothing", "COMM_WORLD"])
def test_a_launcher_of_another_mpi_is_reported(launch, given):
    def program(_):
        from mpi4py import MPI

        # What the other MPI's launcher would have set, and this library ignores.
        foreign = "PMI_SIZE" if MPI.get_vendor()[0] == "Open MPI" else "OMPI_COMM_WORLD_SIZE"
        os.environ[foreign] = "4"
        return caught(hvdlib.init, getattr(MPI, given, None))

    (error,) = launch(program, 1, "alone").succeed()
    assert isinstance(error, ValueError)
    for phrase in ("4 ranks", "MPI reports 1", "two different MPIs"):
        assert phrase in str(error)


def test_comm_world_under_hvdrun_is_not_taken_for_a_job_of_one(launch):
    def program(_):
        from mpi4py import MPI

        return caught(hvdlib.init, MPI.COMM_WORLD)

    for error in launch(program, 2, "hvdrun").succeed():
        assert isinstance(error, ValueError)
        assert "2 ranks (HVDLIB_SIZE), but MPI reports 1" in str(error)


def test_a_place_in_a_job_that_makes_no_sense_is_refused(launch):
    torch = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    cases = {
        "HVDLIB_SIZE=''": {"HVDLIB_RANK": "0"},
        "HVDLIB_RANK='2'": {"HVDLIB_RANK": "2", "HVDLIB_SIZE": "2", "HVDLIB_SECRET": "s"},
        "HVDLIB_RANK='-1'": {"HVDLIB_RANK": "-1", "HVDLIB_SIZE": "2", "HVDLIB_SECRET": "s"},
        "HVDLIB_SECRET must be set": {"HVDLIB_RANK": "0", "HVDLIB_SIZE": "2"},
        "WORLD_SIZE='2'": {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"},
        "pip install mpi4py": {"PMI_SIZE": "2"},
        "RANK='' and WORLD_SIZE='4'": {"WORLD_SIZE": "4", "LOCAL_RANK": "0"},
        "WORLD_SIZE='two'": {"RANK": "0", "WORLD_SIZE": "two"},
        "MASTER_ADDR=''": torch | {"MASTER_ADDR": ""},
        "MASTER_PORT='65536'": torch | {"MASTER_PORT": "65536"},
        "install PyTorch, or set HVDLIB_SECRET": torch,
        "HVDLIB_ variables are missing": torch | {"TORCHELASTIC_RUN_ID": "hvdlib-1"},
    }

    def program(_):
        sys.modules["mpi4py"] = sys.modules["torch"] = None
        errors = []
        for variables in cases.values():
            os.environ.update(variables)
            errors.append(caught(hvdlib.init))
            for name in variables:
                del os.environ[name]
        return errors

    for phrase, error in zip(cases, launch(program, 1, "alone").succeed()[0], strict=True):
        assert isinstance(error, ValueError)
        assert phrase in str(error)


@pytest.fixture
def make_master():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Master("", ""))).variables


def keep_only_torchs_variables(rank):
    """As Kubeflow or a user's `mp.spawn` leaves them."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=os.environ.pop("HVDLIB_SIZE"))
    del os.environ["HVDLIB_RANK"]


def test_rank_and_world_size_make_a_job_beside_the_programs_process_group(launch, make_master):
    masters = {group: make_master() for group in ("after", "before", "ended")}

    def program(rank):
        import torch.distributed as dist

        def ranks_in_group():
            dist.all_gather_object(ranks := [None] * 2, rank)
            return ranks

        def job_with(group):
            os.environ.update(masters[group])
            if group != "after":
                dist.init_process_group("gloo")
            if group == "ended":
                seen = ranks_in_group()
                if rank == 0:
                    fetch("connected")  # to the store that is about to end
                else:
                    connect = dist.TCPStore
                    dist.TCPStore = lambda *a, **k: (connect(*a, **k), post("connected"))[0]
                dist.destroy_process_group()
            hvdlib.init()
            if group == "after":
                dist.init_process_group("gloo")
            if group != "ended":
                seen = ranks_in_group()
                dist.destroy_process_group()
            hvdlib.shutdown()
            hvdlib.init()
            ranks = hvdlib.allgather_object(rank)
            hvdlib.shutdown()
            return seen, ranks

        keep_only_torchs_variables(rank)
        del os.environ["HVDLIB_SECRET"]
        return list(map(job_with, masters))

    job = launch(program, 2, "plain", GLOO_SOCKET_IFNAME="lo")
    assert job.succeed() == [[([0, 1], [0, 1])] * 3] * 2


def test_without_torch_a_secret_makes_that_job_and_a_child_stays_out(launch, make_master):
    def program(rank):
        sys.modules["torch"] = None
        keep_only_torchs_variables(rank)
        hvdlib.init()
        command = [sys.executable, "-c", "import hvdlib; hvdlib.init()"]
        child = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        return hvdlib.allgather_object(rank), "child of a rank" in child.stderr

    assert launch(program, 2, "plain", **make_master()).succeed() == [([0, 1], True)] * 2


@pytest.mark.parametrize("via", ["plain", "hvdrun", "mpirun-shm"])
def test_a_launcher_of_several_ranks_wins_over_rank_and_world_size(launch, via):
    def program(rank):
        os.environ.update(RANK="4", WORLD_SIZE="5")
        hvdlib.init()
        return hvdlib.allgather_object(rank)

    assert launch(program, 2, via).succeed() == [[0, 1]] * 2


def test_the_only_rank_of_hvdrun_may_start_a_job_as_mp_spawn_does(launch):
    def program(_):
        sys.modules["torch"] = None  # Saves its import.
        rank = 0 if (child := os.fork()) else 1
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        hvdlib.init()
        ranks = hvdlib.allgather_object(rank)
        return (ranks, os.waitpid(child, 0)[1]) if child else os._exit(0)

    assert launch(program, 1, "hvdrun").succeed() == [([0, 1], 0)]


def test_a_rank_that_never_comes_is_named(launch):
    def program(rank):
        return caught(hvdlib.init) if rank != 1 else None

    results = launch(program, 3, "plain", start_timeout=0.3).succeed()
    for error in (results[0], results[2]):
        assert isinstance(error, hvdlib.PeerLostError)
        assert "HVDLIB_START_TIMEOUT" in str(error)
    assert 1 in results[0].ranks


def test_two_jobs_on_one_host_do_not_meet(launch):
    def job_adding(value):
        def program(_):
            hvdlib.init()
            return hvdlib.allreduce(np.array([value]), op=hvdlib.Sum).item()

        return launch(program, 2, "plain")

    jobs = [job_adding(1), job_adding(10)]
    assert [job.succeed() for job in jobs] == [[2, 2], [20, 20]]


def test_stray_clients_do_not_disturb_start_up(launch):
    def program(rank):
        def listeners_of_rank_0():
            descriptors = Path(f"/proc/{fetch('pid 0')}/fd").iterdir()
            owned = [caught(os.readlink, fd) for fd in descriptors]
            rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
            listening = [row for row in rows if row[3] == "00010000"]
            return [row[7] for row in listening if f"socket:[{row[6]}]" in owned]

        strays = []
        if rank == 1:
            until(listeners_of_rank_0, "rank 0 to listen")
            (address,) = listeners_of_rank_0()
            greetings = [b"", b"half", bytes(32), b"GET / HTTP/1.1\r\n" * 50] * 40
            for number, greeting in enumerate(greetings):
                strays.append(stray := socket.socket(socket.AF_UNIX))
                stray.connect("\0" + address[1:])
                caught(stray.sendall, greeting)
                if number % 5 == 0:
                    strays.pop().close()
        hvdlib.init()
        total = hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()
        answers = [caught(stray.recv, 100) for stray in strays]
        post(f"told {rank}", [answer for answer in answers if isinstance(answer, bytes) and answer])
        return total, listeners_of_rank_0() if rank == 0 else []

    job = launch(program, 2, "plain")
    assert job.succeed() == [(2, [])] * 2
    assert job.posted("told 1") == []


def test_init_works_off_the_main_thread_and_keeps_the_programs_signal_handlers(launch):
    def program(_):
        from concurrent.futures import ThreadPoolExecutor

        def handlers():
            return [signal.getsignal(number) for number in signal.valid_signals()]

        before = handlers()
        with ThreadPoolExecutor() as pool:
            pool.submit(hvdlib.init).result()
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item(), handlers() == before

    assert launch(program, 2, "plain").succeed() == [(2, True)] * 2


def test_a_low_soft_limit_of_descriptors_is_raised(launch):
    def program(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 1024))
        hvdlib.init()
        return hvdlib.allreduce(np.ones(1), op=hvdlib.Sum).item()

    assert launch(program, 6, "plain").succeed() == [6] * 6
