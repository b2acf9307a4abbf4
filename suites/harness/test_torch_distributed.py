"""`init_process_group` needs only its backend, however the ranks were started."""

import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ranks(1)

SUITE = """
    import os, subprocess
    import pytest

    @pytest.fixture
    def dist():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        yield dist
        dist.destroy_process_group()

    def total(dist):
        import torch

        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        return value

    @pytest.mark.parametrize("again", range(8))
    def test_sum(dist, again):
        assert total(dist) == 3
        assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(dist.get_rank())

    def test_failure(dist):
        assert total(dist) == 3 and dist.get_rank() == 0

    def test_after(dist):
        assert total(dist) == 3

    def test_children_get_the_variables_only_for_a_job_of_the_tests_own(monkeypatch):
        def in_child():
            return subprocess.getoutput("echo $RANK:$WORLD_SIZE:$MASTER_PORT")

        assert in_child() == "::"
        assert os.system('test -z "$WORLD_SIZE"') == 0
        monkeypatch.setenv("MASTER_PORT", "1")
        assert in_child() == f"{os.environ['RANK']}:2:1"
"""
OUTCOMES = ["passed"] * 8 + ["failed", "passed", "passed"]


def test_in_both_modes(project, on_two):
    project.write(SUITE)
    assert list(on_two().outcomes.values()) == OUTCOMES


def test_in_pytest_s_own_process(project):
    project.write(
        SUITE + "\n    @pytest.mark.ranks(1)\n    def test_one(dist): assert total(dist) == 1"
    )
    assert project.run("-k", "test_one").outcomes == {"test_one": "passed"}


@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_is_a_launcher(project, nodes, monkeypatch):
    alone = "\n    @pytest.mark.ranks(1)\n    def test_one(dist): assert total(dist) == 1"
    project.write(SUITE + alone)
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = project.command()[1:]
    if nodes == 2:  # As the ranks would see it.
        monkeypatch.setenv("HVDTEST_HOST", "127.0.0.1")
        command = ["--no-python", "env", "LOCAL_WORLD_SIZE=1", sys.executable, *command]
    run = project.finish(project.start([*torchrun, *command], env=os.environ))
    assert (run.status, list(run.outcomes.values())) == (1, [*OUTCOMES, "passed"])
    assert run.out.count("test session starts") == 1
