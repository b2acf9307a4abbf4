"""The GPUs in `hvdlib info`. Children of a test inherit its simulated layout."""

import re
import socket
import subprocess

import pytest

from jobs.job import clean_environment, tool

pytestmark = pytest.mark.ranks(1)


def info(*launcher, **settings):
    command, env = [*launcher, tool("hvdlib"), "info"], clean_environment(**settings)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    done.stdout = done.stdout.replace("[0]<stdout>:", "")
    return done


def section(done, title):
    (body,) = re.findall(rf"(?m)^ ?{title}\n((?:  .*\n)*)", done.stdout)
    return [re.split(r"  +", line.strip()) for line in body.splitlines()]


@pytest.mark.parametrize("launcher", ["mpirun", "hvdrun"])
def test_under_a_launcher_it_lists_rank_host_and_device(gpus, show, launcher, tmp_path):
    gpus.install(3)
    show("2,0")
    done = info(tool(launcher), "-np", "3", timeline=tmp_path / "timeline.json")
    assert (done.returncode, done.stderr) == (0, "")
    host, names = socket.gethostname(), [f"{gpus.uuid(n)} (Simulated GPU {n})" for n in range(3)]
    assert section(done, "Visible GPUs") == [["0", names[2]], ["1", names[0]]]
    assert section(done, "Ranks") == [
        ["rank", "host", "CUDA_VISIBLE_DEVICES", "device", "GPU"],
        ["0", host, "'2,0'", "0", f"{names[2]}, shared with rank 2"],
        ["1", host, "'2,0'", "1", names[0]],
        ["2", host, "'2,0'", "0", f"{names[2]}, shared with rank 0"],
    ]
    assert gpus.touched() == [[]]
    assert not any(tmp_path.iterdir())


def test_a_job_that_cannot_start_still_gets_the_report(gpus, show):
    gpus.install(1)
    show("-1")
    done = info(rank=0, size=2)
    assert done.returncode == 1
    assert done.stderr.startswith("hvdlib: cannot list the ranks: HVDLIB_SECRET must be set")
    reason = "no GPU is visible with CUDA_VISIBLE_DEVICES='-1'"
    assert section(done, "Visible GPUs") == [["none", reason]]
