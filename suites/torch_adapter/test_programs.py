"""Whole programs: Horovod scripts under hvdlib.compat, and the digits example."""

import os
import sys
import textwrap
from pathlib import Path

import pytest

from jobs.job import run_job

COMPAT = [sys.executable, "-m", "hvdlib.compat"]
ON_TWO_RANKS = [Path(sys.executable).with_name("hvdrun"), "-np", "2"]

pytestmark = pytest.mark.ranks(1, timeout=300)


@pytest.fixture
def run(tmp_path):
    def run(*command, status=0, **files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        done = run_job(command, cwd=tmp_path, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


HOROVOD_SCRIPT = """
    import torch
    import horovod.torch as hvd
    from horovod.common.exceptions import HorovodInternalError
    from horovod.torch.mpi_ops import Average, allreduce_async_, synchronize
    from horovod.torch.sync_batch_norm import SyncBatchNorm
    import hvdlib.torch

    assert hvd is hvdlib.torch and hvd.__spec__.name == "hvdlib.torch"
    assert HorovodInternalError is hvd.HorovodInternalError
    if torch.version.cuda is None:  # Its CUDA builds bring NCCL along.
        assert not (hvd.nccl_built() or hvd.cuda_built())
    assert not (hvd.rocm_built() or hvd.ddl_built() or hvd.ccl_built())
    hvd.init()
    assert hvd.gloo_built() and hvd.gloo_enabled() and not hvd.mpi_enabled()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), SyncBatchNorm(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * hvd.size(), momentum=0.5)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        optimizer, named_parameters=model.named_parameters(), compression=hvd.Compression.fp16
    )
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 3)).sin().sum().backward()
        optimizer.step()
    mean = synchronize(allreduce_async_(model[0].weight.detach().clone(), op=Average))
    print("equal:", torch.equal(mean, model[0].weight))
"""


def test_a_horovod_script_runs_unchanged(run):
    output = run(*ON_TWO_RANKS, *COMPAT, "train.py", train=HOROVOD_SCRIPT)
    assert output.count("equal: True") == 2


@pytest.mark.parametrize("target", [["job/main.py"], ["-m", "job.main"]], ids=["path", "module"])
def test_a_program_starts_as_under_python(run, target):
    main = """
        import sys
        print(__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].__file__)
        sys.exit(7)
    """
    arguments = [*target, "-h", "-m", "two words"]
    assert run(*COMPAT, *arguments, status=7, job__main=main) == run(
        sys.executable, *arguments, status=7
    )


WORKERS = """
    import multiprocessing, subprocess, sys

    def work():
        import horovod
        from horovod.common.process_sets import ProcessSet
        print("worker has", horovod.__version__, ProcessSet.__module__, flush=True)

    if __name__ == "__main__":
        if "install" in sys.argv:
            import hvdlib.compat
            hvdlib.compat.install()
            hvdlib.compat.install()
        for method in ("spawn", "forkserver", "fork"):
            worker = multiprocessing.get_context(method).Process(target=work)
            worker.start()
            worker.join()
        subprocess.run([sys.executable, "-c", "import main; main.work()"], check=True)
"""


@pytest.mark.parametrize(
    "command",
    [[*COMPAT, "main.py"], [sys.executable, "main.py", "install"]],
    ids=["runner", "install"],
)
def test_workers_of_every_kind_get_hvdlib(run, command):
    assert run(*command, main=WORKERS).count("worker has 0.28.1 hvdlib") == 4


@pytest.mark.parametrize(
    "statement", ["import horovod.mxnet", "from horovod import mxnet", "import horovod.mxnet.x"]
)
def test_an_unsupported_module_says_so(run, statement):
    output = run(*COMPAT, "main.py", status=1, main=statement)
    assert "ModuleNotFoundError: horovod.mxnet is not supported by hvdlib" in output


def test_without_install_there_is_no_horovod(run):
    output = run(sys.executable, "-c", "import hvdlib.compat; import horovod", status=1)
    assert "No module named 'horovod'" in output


def test_an_installed_horovod_is_passed_over_unless_it_is_already_imported(run):
    install = "import hvdlib.compat; hvdlib.compat.install()"
    program = f"{install}; import horovod; print(horovod.__version__)"
    assert run(sys.executable, "-c", program, horovod="__version__ = 'real'") == "0.28.1\n"
    output = run(sys.executable, "-c", f"import horovod; {install}", status=1)
    assert "before horovod is first imported" in output


def test_horovods_exceptions_keep_their_arguments(run):
    main = """
        import pickle
        from horovod.common.exceptions import HorovodVersionMismatchError, HostsUpdatedInterrupt
        update = pickle.loads(pickle.dumps(HostsUpdatedInterrupt(skip_sync=True)))
        mismatch = pickle.loads(pickle.dumps(HorovodVersionMismatchError("torch", "2", "1")))
        print(isinstance(update, RuntimeError), update.skip_sync, mismatch.installed_version)
    """
    assert run(*COMPAT, "main.py", main=main) == "True True 1\n"


def test_the_runner_explains_bad_arguments(run):
    assert run(*COMPAT, status=2) == run(*COMPAT, "--help")
    assert "no such file: absent.py" in run(*COMPAT, "absent.py", status=2)


@pytest.mark.extended
def test_the_digits_example_reaches_its_accuracy(run):
    example = Path(__file__).parents[2] / "examples" / "digits.py"
    assert "held-out accuracy on 2 ranks" in run(*ON_TWO_RANKS, sys.executable, os.fspath(example))
