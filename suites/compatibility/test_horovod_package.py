"""packaging/horovod, and the helper modules that Horovod's clients import.

ci/package installs the distribution. Here its folder is on the path. The expected values of the
host functions and the digest are what Horovod 0.28.1 returned.
"""

import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from hvdlib.compat._finder import HOROVOD_VERSION
from jobs.job import clean_environment, run_job, tool

pytestmark = pytest.mark.ranks(1, timeout=300)
CHECKOUT = Path(__file__).parents[2]
PACKAGE = CHECKOUT / "packaging" / "horovod"
SUM = "import hvdlib as h, numpy; h.init(); print('sum', h.allreduce(numpy.array(1), op=h.Sum))"


@pytest.fixture(params=["package", "compat"])
def python(request, tmp_path):
    """Runs a source text or Python's arguments, with either way of providing `horovod`."""
    env = clean_environment()
    command = [sys.executable, "-m", "hvdlib.compat"]
    if request.param == "package":
        env["PYTHONPATH"], command = str(PACKAGE), [sys.executable]

    def run(*arguments, source=None, status=0, under=()):
        if source is not None:
            (tmp_path / "main.py").write_text(textwrap.dedent(source))
            arguments = ("main.py", *arguments)
        done = run_job([*under, *command, *arguments], cwd=tmp_path, env=env, timeout=200)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_the_versions_agree():
    own, package = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (CHECKOUT, PACKAGE)
    )
    assert package["version"] == HOROVOD_VERSION
    assert package["dependencies"] == [f"hvdlib=={own['version']}"]
    assert f"\n## {own['version']}\n" in (CHECKOUT / "CHANGELOG.md").read_text()


def test_a_script_needs_no_change(python):
    source = """
        import horovod, horovod.torch as hvd, hvdlib.compat, hvdlib.torch, torch
        hvdlib.compat.install()
        assert hvd is hvdlib.torch and horovod.__version__ == "0.28.1"
        hvd.init()
        print("mean", hvd.allreduce(torch.tensor(float(hvd.rank()))).item())
    """
    assert python(source=source, under=[tool("hvdrun"), "-np", "2"]).count("mean 0.5") == 2


def test_the_package_leaves_the_environment_alone(tmp_path):
    source = "import os, sys; a = {**os.environ}, [*sys.path]; import horovod.runner.launch; "
    source += "assert a == (os.environ, sys.path)"
    env = clean_environment(PYTHONPATH=PACKAGE)
    done = run_job([sys.executable, "-c", source], cwd=tmp_path, env=env, timeout=200)
    assert done.returncode == 0, done.stderr


def test_the_launcher_as_a_module(python):
    launcher = ("-m", "horovod.runner.launch")
    assert python(*launcher, "-np", "2", sys.executable, "-c", SUM).count("sum 2") == 2
    assert python(*launcher, "--version") == "0.28.1\n"
    python(*launcher, "-np", "2", "sh", "-c", "exit 7", status=7)
    assert "horovodrun: error" in python(*launcher, "-np", "none", "true", status=2)


def test_launching_with_an_options_object(python):
    source = """
        import os, sys, pytest
        from horovod.runner import _HorovodArgs
        from horovod.runner.launch import _run

        args = _HorovodArgs()
        assert (args.num_proc, args.hosts) == (1, None)
        args.np, args.hosts, args.use_gloo, args.use_mpi = 2, "localhost:2", True, False
        args.verbose, args.nics, args.fusion_threshold_mb = 0, set(), 3
        args.run_func = lambda: (os.environ["HOROVOD_RANK"], os.environ["HVDLIB_FUSION_THRESHOLD"])
        assert _run(args) == [("0", "3MiB"), ("1", "3MiB")]

        args.run_func, args.command = None, [sys.executable, "-c", sys.argv[1]]
        assert _run(args) is None
        args.command = ["sh", "-c", "exit 7"]
        with pytest.raises(RuntimeError, match="status 7"):
            _run(args)
        args.colour = "red"
        with pytest.raises(ValueError, match="--colour"):
            _run(args)
    """
    assert python(SUM, source=source).count("sum 2") == 2


def test_parsed_arguments_have_horovods_names_and_can_be_run(python):
    source = """
        from horovod.runner.launch import _run, parse_args
        args = parse_args()
        assert (args.num_proc, args.min_num_proc, args.cooldown_range) == (2, 1, [1, 2])
        assert (args.np, args.min_np, args.max_np) == (2, 1, None)
        assert args.use_gloo and not args.use_mpi and args.no_stall_check
        assert (args.nics, args.start_timeout, args.fusion_threshold_mb) == ({"lo"}, 50, 3)
        _run(args)
    """
    flags = "-np 2 --min-np 1 --blacklist-cooldown-range 1 2 --gloo --no-stall-check"
    flags += " --network-interface lo --start-timeout 50 --fusion-threshold-mb 3"
    assert python(*flags.split(), sys.executable, "-c", SUM, source=source).count("sum 2") == 2


def test_what_is_missing_can_be_asked_for(python):
    source = """
        import pytest
        from importlib.util import find_spec
        from horovod.runner.common.util import env

        assert find_spec("horovod.runner.launch") and find_spec("horovod.torch")
        assert find_spec("horovod.spark") is find_spec("horovod.runner.gloo_run") is None
        with pytest.raises(ModuleNotFoundError, match="horovod.spark is not supported by hvdlib"):
            from horovod.spark import run
        with pytest.raises(ModuleNotFoundError, match="horovod.spark is not supported by hvdlib"):
            find_spec("horovod.spark.keras")  # As for any module whose parent is missing.
        with pytest.raises(AttributeError, match="env.colour is not supported by hvdlib"):
            env.colour
    """
    python(source=source)


def test_hosts(python):
    source = """
        import pathlib, pytest
        from horovod.runner.common.util import hosts

        assert hosts.parse_hosts_and_slots("a:2,b:1") == (["a", "b"], {"a": 2, "b": 1})
        pathlib.Path("hostfile").write_text("a slots=2\\nb slots=4\\n")
        assert hosts.parse_host_files("hostfile") == "a:2,b:4"
        listed = hosts.parse_hosts("a:1,b:3,c:2")
        assert [(host.hostname, host.slots) for host in listed] == [("a", 1), ("b", 3), ("c", 2)]

        def assigned(*limits):
            slots = hosts.get_host_assignments(listed, *limits)
            return " ".join(f"{slot.hostname}={slot.to_response_string()}" for slot in slots)

        assert assigned(2, 4) == "a=0,4,0,1,0,2 b=1,4,0,3,1,2 b=2,4,1,3,0,1 b=3,4,2,3,0,1"
        assert assigned(5) == (
            "a=0,6,0,1,0,3 b=1,6,0,3,1,3 b=2,6,1,3,0,2 b=3,6,2,3,0,1 c=4,6,0,2,2,3 c=5,6,1,2,1,2"
        )
        with pytest.raises(ValueError, match="7 processes need more slots"):
            assigned(7)
    """
    python(source=source)


def test_small_helpers(python):
    source = """
        import pickle, pytest
        from horovod.common import util
        from horovod.runner.common.util import codec, env, host_hash, secret, timeout

        key = secret.make_secret_key()
        assert len(key) == 32 and key != secret.make_secret_key()
        digest = secret.compute_digest(b"k", b"m")
        assert digest.hex().startswith("b60090e3052297ae")
        assert [secret.check_digest(b"k", text, digest) for text in (b"m", b"n")] == [True, False]

        timeout.Timeout(1000, "unused").check_time_out_for("nothing")
        with pytest.raises(timeout.TimeoutException, match="no hosts came"):
            timeout.Timeout(0, "no {activity} came").check_time_out_for("hosts")
        assert codec.loads_base64(codec.dumps_base64(lambda: 3))() == 3
        assert host_hash.host_hash() != host_hash.host_hash("salt")

        assert [n for n in range(9) if util.num_rank_is_power_2(n)] == [1, 2, 4, 8]
        assert pickle.loads(pickle.dumps(util.gloo_built))(verbose=True)
        assert util.is_iterable("a") and not util.is_iterable(3)
        at_least = util.is_version_greater_equal_than
        assert at_least("2.10.0+cpu", "2.9.1") and at_least("2.9", "2.9.0")
        assert not at_least("2.9.1", "2.10.0")
        with pytest.raises(ModuleNotFoundError, match="service is not supported by hvdlib"):
            import horovod.runner.common.service
        print(env.get_env_rank_and_size(), host_hash.host_hash())
    """
    lines = python(source=source, under=[tool("hvdrun"), "-np", "2"]).splitlines()
    host = lines[0].split()[-1]
    assert sorted(lines) == [f"[{rank}]<stdout>:({rank}, 2) {host}" for rank in range(2)]
