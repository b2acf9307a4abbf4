"""What ends an elastic job, and what does not."""

import os
import select
import signal

import pytest

import hvdlib
from _hvdbase.syscalls import pidfd_open
from elastic.elastic_job import DISCOVERY, PATIENCE, REPLACING

pytestmark = pytest.mark.ranks(1)


def program(body):
    return f"""
    hvdlib.init()

    @hvdlib.elastic.run
    def train(state):
        log("resume")
        state.commit()
        {body}
        hvdlib.barrier()

    train(hvdlib.elastic.ObjectState(mark=NUMBER))
    """


def test_a_mismatch_ends_it_at_once(launch_elastic):
    source = program("hvdlib.allreduce(np.ones(1 + hvdlib.rank()))")
    job = launch_elastic(source, "-np", 2, "--min-np", 1, *REPLACING).finish(1)
    assert len(job.events("resume")) == 2
    assert "raised MismatchError: allreduce at" in job.output.partition("the job has ended")[2]


@pytest.mark.parametrize(
    "fault", ["raise hvdlib.HorovodInternalError('always')", "assert hvdlib.rank() == 0"]
)
def test_a_failure_that_comes_back_is_not_retried_for_ever(launch_elastic, fault):
    job = launch_elastic(program(fault), "-np", 2, "--min-np", 2, *REPLACING).finish(1)
    assert job.column("resume", "worker").count((0,)) == 4
    assert "the job has ended: it failed 4 times with no progress" in job.output


@pytest.mark.parametrize(
    ("body", "flags", "status", "message"),
    [
        ("NUMBER == 1 and die()", ["--min-np", 2], 137, "fewer than 2 workers are left"),
        ("die()", ["--min-np", 1], 137, "no worker that holds the state is left"),
        (
            "hvdlib.rank() and die()",
            ["--max-np", 2, "--reset-limit", 1, *REPLACING],
            137,
            "reset-l",
        ),
        ("NUMBER == 1 and die()", [*DISCOVERY, "--elastic-timeout", 3], 137, "had 1 of the 2"),
    ],
)
def test_it_gives_up_with_the_reason(launch_elastic, body, flags, status, message):
    job = launch_elastic(program(body), "-np", 2, *flags, hosts="localhost:2").finish(status)
    assert message in job.output.splitlines()[-1]


def test_a_worker_that_leaves_quietly_is_only_lost(launch_elastic):
    job = launch_elastic(program("NUMBER == 0 and sys.exit()"), "-np", 2, "--min-np", 1).finish()
    assert job.column("resume", "worker", "size")[2:] == [(1, 1)]


def test_a_stopped_worker_is_given_up_on(launch_elastic):
    source = program("NUMBER == 1 and os.kill(os.getpid(), signal.SIGSTOP)")
    flags = ["--stall-check-shutdown-time-seconds", 2, "--elastic-timeout", 3]
    job = launch_elastic(source, "-np", 2, "--min-np", 1, *flags).finish()
    assert job.column("resume", "worker", "size")[2:] == [(0, 1)]
    assert "worker 1 did not come back in time" in job.output


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (program("pass") + "sys.exit(5 * (NUMBER == 0))", 5),
        ("hvdlib.init(); sys.exit(5 * (NUMBER == 0))", 5),
        ("sys.exit(5)", 5),
        ("pass", 0),
        (program("sys.exit()"), 0),
    ],
    ids=["after-training", "not-elastic", "before-init", "no-init", "all-within"],
)
def test_the_exit_status(launch_elastic, source, status):
    launch_elastic(source, "-np", 2, "--min-np", 1, *REPLACING).finish(status)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_worker_outlives_the_launcher(launch_elastic, number, status):
    job = launch_elastic(program("signal.pause()"), "-np", 2, "--min-np", 1, *REPLACING)
    job.await_events("resume", 2)
    pidfds = [pidfd_open(pid) for (pid,) in job.column("resume", "pid")]
    job.process.send_signal(number)
    job.finish(status)
    for pidfd in pidfds:
        assert select.select([pidfd], [], [], PATIENCE)[0]
        os.close(pidfd)
    assert len(job.events("resume")) == 2


def test_a_program_may_finish_early_on_a_signal(launch_elastic):
    source = """
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        hvdlib.init()

        @hvdlib.elastic.run
        def train(state):
            log("resume")
            while not heard:
                os.sched_yield()

        train(hvdlib.elastic.ObjectState())
        log("end")
    """
    job = launch_elastic(source, "-np", 2, "--min-np", 1)
    job.await_events("resume", 2)
    job.process.terminate()
    assert len(job.finish().events("end")) == 2


def test_a_signal_to_every_process_leaves_the_workers_to_finish(launch_elastic):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        signal.signal(signal.SIGTERM, lambda *_: NUMBER and sys.exit(3))
        hvdlib.init()

        @hvdlib.elastic.run
        def train(state):
            log("resume", agent=os.getppid())
            while not signal.sigtimedwait([signal.SIGUSR1], 1):
                pass
            log("saved")
            sys.exit()

        train(hvdlib.elastic.ObjectState())
    """
    job = launch_elastic(source, "-np", 2, "--min-np", 1)
    job.await_events("resume", 2)
    (_, saver, _), (_, quitter, _) = rows = sorted(job.column("resume", "worker", "pid", "agent"))
    with open(pidfd_open(quitter)) as end:
        for pid in (*(agent for _, _, agent in rows), job.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert select.select([end], [], [], PATIENCE)[0]
    os.kill(saver, signal.SIGUSR1)
    assert job.finish(143).column("saved", "worker") == [(0,)]


def test_the_state_moves_when_every_host_is_replaced(launch_elastic):
    source = """
        hvdlib.init()

        @hvdlib.elastic.run
        def train(state):
            list_hosts("127.0.0.1")
            await_size(state, 0 if NUMBER == 0 else 1)

        state = hvdlib.elastic.ObjectState(mark=NUMBER)
        train(state)
        log("end", mark=state.mark)
    """
    job = launch_elastic(source, "-np", 1, "--max-np", 1, *DISCOVERY, hosts="localhost").finish()
    assert job.column("end", "worker", "size", "mark") == [(1, 1, 0)]


def test_a_discovery_script_may_fail_hang_and_babble(launch_elastic, tmp_path):
    script = tmp_path / "find $hosts.sh"
    script.write_text("""
        echo >>runs
        case $(wc -l <runs) in
          1) echo no route >&2; exit 3 ;;
          2) echo localhost:1 ;;
          3) sleep 600 ;;
          4) echo '<html>' ;;
          *) printf '\\357\\273\\277# ours\\r\\n\\r\\nlocalhost\\r\\nlocalhost\\r\\n' ;;
        esac
    """)
    script.chmod(0o755)
    flags = ["--host-discovery-script", script.name, "--slots-per-host", 2, "--start-timeout", 5]
    job = launch_elastic(program("await_size(state, 2)"), "-np", 1, *flags).finish()
    assert sorted(job.column("resume", "worker", "size")) == [(0, 1), (0, 2), (1, 2)]
    for trouble in (
        "status 3: no route",
        "did not finish within 5 s",
        "cannot understand '<html>'",
    ):
        assert trouble in job.output


def test_run_returns_the_results_of_the_survivors():
    def work():
        number = int(os.environ["HOROVOD_RANK"])
        hvdlib.init()

        @hvdlib.elastic.run
        def train(state):
            if number == 0:
                raise OSError("a bad disk")
            return hvdlib.allgather_object(number)

        return train(hvdlib.elastic.ObjectState()), hvdlib.rank()

    assert hvdlib.run(work, num_proc=3, min_num_proc=2) == [([1, 2], 0), ([1, 2], 1)]
