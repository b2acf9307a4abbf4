"""Whole jobs: a graph waits in a collective while its rank or a peer goes away, and other things
that need processes of their own."""

import ctypes
import os
import signal
import sys
import threading

import pytest
import tensorflow as tf

from jobs.fork_server import ForkServer
from jobs.inside_rank import await_submission, caught, fetch, post, send

pytestmark = pytest.mark.ranks(1, timeout=300)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with ForkServer(tmp_path_factory.mktemp("jobs"), "tensorflow") as server:
        yield server.run


@pytest.fixture
def join():
    """For a rank: gives hvdlib.tensorflow, and a callable that sums ones in the given mode."""

    def join(mode="function"):
        import hvdlib.tensorflow as hvd

        hvd.init()

        def count():
            return hvd.allreduce(tf.constant(1), op=hvd.Sum, name="count")

        if mode != "v1":
            step = tf.function(count, autograph=False) if mode == "function" else count
            return hvd, lambda: int(step())
        tf.compat.v1.disable_eager_execution()
        total, session = count(), tf.compat.v1.Session()
        return hvd, lambda: int(session.run(total))

    return join


@pytest.fixture
def once_waiting():
    def start(action):
        thread = threading.Thread(target=lambda: (await_submission(), action()))
        thread.start()
        return thread

    return start


def assert_unknown(error, *phrases):
    assert isinstance(error, tf.errors.UnknownError), repr(error)
    assert "PeerLostError" in str(error)  # by which hvdrun tells a survivor from the cause
    for phrase in phrases:
        assert phrase in error.message


def test_a_killed_peer(jobs, join, once_waiting):
    def program(rank):
        _, count = join()
        assert count() == 2
        if rank == 1:
            post("stepped")
            signal.pause()
        fetch("stepped")
        once_waiting(lambda: send(1, signal.SIGKILL))
        return caught(count), caught(count)

    for error in jobs(program, statuses=[0, -signal.SIGKILL])[0]:
        assert_unknown(error, "'count'", "rank 1 ", "killed")


@pytest.mark.parametrize("mode", ["eager", "function", "v1"])
def test_ctrl_c_interrupts_the_wait_and_tells_the_peer(jobs, join, once_waiting, mode):
    def program(rank):
        hvd, count = join(mode)
        if rank == 0:
            once_waiting(lambda: send(0, signal.SIGINT))
            post("interrupted", type(caught(count)))
        interruption, loss = fetch("interrupted"), caught(hvd.allgather_object, rank)
        hvd.shutdown()
        hvd.init()
        return interruption, loss, count()

    (interruption, _, total), (_, loss, _) = jobs(program)
    assert (interruption, total) == (KeyboardInterrupt, 2)
    assert_unknown(loss, "rank 0 ", "KeyboardInterrupt")


def test_ctrl_c_interrupts_a_graph_after_the_program_has_restored_the_handler(
    jobs, join, once_waiting
):
    def program(rank):
        _, count = join("function")
        signal.signal(signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        if rank == 0:
            once_waiting(lambda: send(0, signal.SIGINT))
            post("interrupted", type(caught(count)))
        return fetch("interrupted")

    assert jobs(program) == [KeyboardInterrupt] * 2


def test_no_other_thread_changes_the_disposition_of_sigint(jobs, join):
    """The program sets Python's handler behind Python's back, so only a graph could replace it."""

    def program(_):
        from jobs.inside_rank import libc

        libc.signal.restype = libc.PyOS_getsig.restype = ctypes.c_void_p
        pythons = libc.PyOS_getsig(signal.SIGINT)
        _, count = join("function")
        libc.signal(signal.SIGINT, ctypes.c_void_p(pythons))
        return count(), libc.PyOS_getsig(signal.SIGINT) == pythons

    assert jobs(program) == [(2, True)] * 2


def test_a_program_that_handles_ctrl_c_finishes_its_step(jobs, join, once_waiting):
    """The rank has looked at the signal by the time that its stall warning is due."""

    def program(rank):
        from jobs.inside_rank import await_output

        os.environ["HVDLIB_STALL_CHECK_TIME_SECONDS"] = "0.3"
        _, count = join()
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append("SIGINT"))
        if rank == 0:
            once_waiting(lambda: send(0, signal.SIGINT))
        else:
            await_output("'count'")
        return count(), heard

    assert jobs(program) == [(2, ["SIGINT"]), (2, [])]


def test_a_program_exits_while_a_thread_of_it_waits_in_a_graph(jobs, join):
    def program(rank):
        hvd, count = join()
        if rank == 1:
            return caught(hvd.allgather_object, rank)
        threading.Thread(target=caught, args=[count], daemon=True).start()
        await_submission()
        return sys.exit(7)

    assert_unknown(jobs(program, statuses=[7, 0])[1], "rank 0 exited")


def test_opposite_orders_in_a_function_on_one_thread(jobs, join):
    """Rank 1 insists on each order in turn, so one of them is the opposite of rank 0's."""

    def program(rank):
        tf.config.threading.set_inter_op_parallelism_threads(1)
        hvd, _ = join()

        @tf.function(autograph=False)
        def step(order):
            sums = {}
            for name in order if rank == 1 else "ab":
                with tf.control_dependencies(list(sums.values()) if rank == 1 else []):
                    sums[name] = hvd.allreduce(ord(name) + rank, op=hvd.Sum, name=name)
            return sums

        return [tf.nest.map_structure(int, step(order)) for order in ("ab", "ba")]

    assert jobs(program) == [[{"a": 97 + 98, "b": 98 + 99}] * 2] * 2


def test_the_adapter_may_be_imported_after_init_and_refuses_a_forked_child(jobs, join):
    def program(rank):
        import hvdlib

        hvdlib.init()
        _, count = join()
        if (child := os.fork()) == 0:
            post(f"child {rank}", caught(count))
            os._exit(0)
        os.waitpid(child, 0)
        return fetch(f"child {rank}"), count()

    for error, total in jobs(program):
        assert (type(error), total) == (tf.errors.FailedPreconditionError, 2)
        assert "forked" in error.message


def test_an_mpi_for_one_thread_serves_eager_calls_and_refuses_graphs(jobs, join):
    def program(rank):
        import mpi4py

        for name in ("RANK", "SIZE", "SECRET"):
            del os.environ[f"HVDLIB_{name}"]
        os.environ["HVDLIB_BACKEND"] = "mpi"
        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI  # noqa: F401

        return join("eager")[1](), caught(join("function")[1])

    ((total, error),) = jobs(program, 1)
    assert (total, type(error)) == (1, tf.errors.FailedPreconditionError)
    assert "thread_level='multiple'" in error.message


def test_a_missing_function_of_the_c_api_is_named_with_the_version(jobs):
    def program(rank):
        from numpy.linalg import _umath_linalg
        from tensorflow.python.client import _pywrap_tf_session

        _pywrap_tf_session.__file__ = _umath_linalg.__file__
        return repr(caught(__import__, "hvdlib.tensorflow"))

    expected = f"hvdlib does not support TensorFlow {tf.__version__}: its C API lacks TF_NewStatus"
    assert jobs(program, 1) == [repr(ImportError(expected))]


def test_an_import_that_failed_late_can_be_repeated(jobs, join):
    def program(rank):
        import importlib

        from tensorflow.python.saved_model import save

        build = vars(save).pop("_build_meta_graph")
        errors = [type(caught(__import__, "hvdlib.tensorflow")) for _ in range(2)]
        save._build_meta_graph = build
        hvd, count = join()
        importlib.reload(hvd)
        return errors, save._build_meta_graph.__wrapped__ is build, count()

    assert jobs(program, 1) == [([ImportError, ImportError], True, 1)]


def test_horovods_modules_resolve_to_hvdlibs(jobs):
    def program(rank):
        import hvdlib.compat

        hvdlib.compat.install()
        import horovod.keras.callbacks
        import horovod.tensorflow as hvd
        import horovod.tensorflow.keras.callbacks
        import hvdlib.tensorflow.keras.callbacks
        from horovod.tensorflow.compression import Compression
        from horovod.tensorflow.functions import broadcast_variables
        from horovod.tensorflow.keras import DistributedOptimizer
        from horovod.tensorflow.mpi_ops import size_op
        from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization

        assert hvd is hvdlib.tensorflow
        assert horovod.keras is hvd.keras is hvdlib.keras
        assert DistributedOptimizer is hvdlib.keras.DistributedOptimizer
        assert SyncBatchNormalization is hvd.SyncBatchNormalization
        names = [
            f"{top}.{keras}.callbacks"
            for top in ("horovod", "hvdlib")
            for keras in ("keras", "tensorflow.keras")
        ]
        assert {sys.modules[name] for name in names} == {hvd.keras.callbacks}
        hvd.init()
        variable = tf.Variable(rank + 1.0)
        broadcast_variables([variable], 1)
        total = hvd.allreduce(variable, op=hvd.Sum, compression=Compression.fp16)
        return float(total), int(size_op()), str(caught(__import__, "horovod.tensorflow.data"))

    refusal = (
        "horovod.tensorflow.data is not supported by hvdlib, which serves `import horovod` here"
    )
    assert jobs(program) == [(4, 2, refusal)] * 2
