"""Settings as people type them."""

import os
import re

import numpy as np
import pytest

import hvdlib
from hvdlib._settings import Settings, read_settings
from jobs.inside_rank import caught

TYPED = {
    "backend": {"SHM": "shm", " mpi\r": "mpi", '"shm"': "shm", "": "auto", "''": "auto"},
    "check": {"Strict": "strict"},
    "fusion_threshold": {
        "0": 0,
        "67108864": 64 << 20,
        "64M": 64 << 20,
        "64 MB": 64 << 20,
        "64MiB": 64 << 20,
        "1.5k": 1536,
        "2g": 2 << 30,
        "1e6": 10**6,
        "1_000_000": 10**6,
        "512b": 512,
    },
    "cache_capacity": {"0": 0, "1024": 1024},
    "deadlock_time_seconds": {
        "30": 30,
        ".5": 0.5,
        "1e3": 1000,
        "90s": 90,
        "500ms": 0.5,
        "10m": 600,
        "10 min": 600,
        "2H": 7200,
        "0": 0,
        "inf": 0,
        "never": 0,
    },
    "stall_check_disable": {"1": True, "True": True, "yes": True, "0": False, "OFF": False},
    "timeline": {"Run 1.json": "Run 1.json", "DYNAMIC": "", "0": "", "off": ""},
}
REFUSED = {
    "backend": ("auto, shm, tcp, mpi, nccl", ["gloo", "shm,mpi", "1"]),
    "check": ("default, strict", ["1", "stict"]),
    "simd": ("one of auto, ", ["sse9"]),
    "fusion_threshold": ("64k", ["-1", "64x", "lots", "1e30", "1e999", "1,5M", "M", "nan"]),
    "cache_capacity": ("0 to 16384", ["-1", "1.5", "99999", "9" * 5000]),
    "start_timeout": ("0 for no limit", ["-1", "nan", "soon", "1e999", "1:30", "s"]),
    "stall_check_disable": ("1, true", ["2", "maybe"]),
    "timeline": ("path of a file", ["1", "true"]),
}


@pytest.mark.parametrize("name", TYPED)
def test_what_is_understood(name):
    variable = f"HVDLIB_{name.upper()}"
    read = {text: getattr(read_settings({variable: text}), name) for text in TYPED[name]}
    assert read == TYPED[name]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", REFUSED)
def test_init_refuses_a_bad_value_by_name_with_the_valid_ones(monkeypatch, name):
    variable = f"HVDLIB_{name.upper()}"
    valid, texts = REFUSED[name]
    for text in texts:
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=re.escape(f"{variable}={text!r}") + f".*{valid}"):
            hvdlib.init()
        assert not hvdlib.is_initialized()


def test_stalls_warn_after_10_s_and_raise_after_60_s_and_a_busy_rank_has_no_limit():
    assert read_settings({}).stall_seconds == (10, 60, 0)


def test_horovods_spelling_is_honoured_and_ours_wins():
    assert read_settings({"HOROVOD_FUSION_THRESHOLD": "7"}).fusion_threshold == 7
    both = {"HOROVOD_CACHE_CAPACITY": "100000", "HVDLIB_CACHE_CAPACITY": "9"}
    assert read_settings(both).cache_capacity == 9
    with pytest.raises(ValueError, match="HOROVOD_CACHE_CAPACITY='100000'"):
        read_settings(both | {"HVDLIB_CACHE_CAPACITY": ""})


@pytest.mark.filterwarnings("error")
def test_known_and_foreign_variables_do_not_warn():
    ours = dict.fromkeys([*Settings().by_variable(), "HVDLIB_RANK", "HVDLIB_OWNER"], "")
    assert read_settings(ours | {"HOROVOD_CYCLE_TIME": "5", "HVDLIBRARY": "x"}) == Settings()


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("HVDLIB_BAKEND", "; did you mean HVDLIB_BACKEND?"),
        ("hvdlib_timeline", "; did you mean HVDLIB_TIMELINE?"),
        ("HVDLIB_STALL_CHECK_TIME", "; did you mean HVDLIB_STALL_CHECK_TIME_SECONDS?"),
        ("HVDLIB_GO_FASTER_PLEASE", ""),
    ],
)
def test_an_unknown_variable_warns(monkeypatch, variable, hint):
    monkeypatch.setenv(variable, "1")
    with pytest.warns(UserWarning, match=variable) as warned:
        hvdlib.init()
    hvdlib.shutdown()
    assert [str(w.message) for w in warned] == [f"{variable} is not a setting of hvdlib{hint}"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "odd"),
    [
        ("backend", "auto"),
        ("check", "strict"),
        ("fusion_threshold", 1),
        ("cache_capacity", 1),
        ("pull_threshold", 1),
        ("timeline", "trace.json"),
    ],
)
def test_ranks_that_disagree_get_an_error_at_init(start, world, backend, name, odd):
    variable = f"HVDLIB_{name.upper()}"
    with pytest.raises(ValueError, match=f"{variable} must be equal") as refusal:
        start(**{name: odd} if world.rank == 1 else {})
    assert f"rank 1: {odd!r}" in str(refusal.value)
    assert "ranks 0, 2: " in str(refusal.value)
    assert not hvdlib.is_initialized()
    assert start(**{name: backend if name == "backend" else ""}).allreduce(np.ones(1)) == 1


@pytest.mark.ranks(2)
def test_ranks_may_differ_in_spelling_and_in_their_own_limits(start, world):
    hvd = start(fusion_threshold=["1M", "1048576"][world.rank], start_timeout=100 + world.rank)
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 2


@pytest.mark.ranks(2)
def test_ranks_must_list_equally_many_process_sets(world):
    with pytest.raises(ValueError, match="process_sets must be equal"):
        hvdlib.init(process_sets=[hvdlib.ProcessSet([0])] * world.rank)


@pytest.mark.ranks(1)
def test_a_backend_that_cannot_serve_the_job_says_why(launch):
    def program(rank):
        os.environ["HVDLIB_BACKEND"] = "mpi"
        without_mpi = caught(hvdlib.init)
        os.environ.update(HVDLIB_BACKEND="shm", HVDLIB_HOST_ID=str(rank))
        return str(without_mpi), str(caught(hvdlib.init))

    for without_mpi, on_two_hosts in launch(program, 2, "plain").succeed():
        assert "started by mpirun" in without_mpi
        assert "HVDLIB_BACKEND=shm needs one host" in on_two_hosts
