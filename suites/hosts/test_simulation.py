"""The simulated hosts themselves: what the other tests here rely on."""

import os
import select
import subprocess
import sys

import pytest

from _hvdbase.syscalls import pidfd_open
from jobs.job import clean_environment, tool

pytestmark = pytest.mark.ranks(1)


def output(command, **options):
    return subprocess.check_output(command, text=True, input="", timeout=60, **options)


def test_ssh_crosses_the_link_unless_it_is_cut(make_hosts, tmp_path):
    first, second = hosts = make_hosts(ssh=True)
    assert (
        output(first.command("sh", "-c", "hostname; pwd"), cwd=tmp_path) == f"host0\n{tmp_path}\n"
    )
    ssh = first.command("ssh", "-o", "ConnectTimeout=1", "host1", "hostname")
    second.cut()
    with pytest.raises(subprocess.CalledProcessError):
        output(ssh, env=hosts.environment())
    second.mend()
    assert output(first.command("ssh", "host1", "hostname"), env=hosts.environment()) == "host1\n"
    assert min(second.sent_bytes(), first.received_bytes()) > 1000


def test_each_host_has_its_own_temporary_folder(make_hosts):
    first, second = hosts = make_hosts(ssh=True)
    script = 'hostname >>"$TMPDIR/note"; cat "$TMPDIR/note"'
    assert output(first.command("sh", "-c", script)) == "host0\n"
    assert output(second.command("sh", "-c", script)) == "host1\n"
    assert output(first.command("ssh", "host1", script), env=hosts.environment()) == "host1\n" * 2


def test_mpich_sends_its_data_over_the_link(make_hosts):
    mpirun = tool("mpirun")
    if "HYDRA" not in output([mpirun, "--version"]):
        pytest.skip("needs MPICH's mpirun")
    hosts = make_hosts(ssh=True)
    source = """if True:
        from mpi4py import MPI
        MPI.COMM_WORLD.Bcast(bytearray(4 << 20))
        if names := MPI.COMM_WORLD.gather(MPI.Get_processor_name()):
            print(*names)
    """
    command = [*hosts.mpich([2, 1], mpirun), sys.executable, "-c", source]
    assert output(command, env=clean_environment()) == "host0 host0 host1\n"
    assert hosts[1].received_bytes() >= 4 << 20


SINK = """if True:
    import socket
    with socket.create_server(("", 7000)) as server:
        print(flush=True)
        with server.accept()[0] as peer:
            while peer.recv(1 << 20):
                pass
"""
SOURCE = """if True:
    import socket, sys, time
    with socket.create_connection((sys.argv[1], 7000)) as peer:
        start = time.monotonic()
        peer.sendall(bytes(int(sys.argv[2])))
        peer.shutdown(socket.SHUT_WR)
        peer.recv(1)
        print(time.monotonic() - start)
"""
RATE = 2e7


def rate(sender, receiver, size=1_000_000):
    python = [sys.executable, "-S", "-c"]
    with subprocess.Popen(receiver.command(*python, SINK), stdout=subprocess.PIPE) as sink:
        sink.stdout.readline()
        return 8 * size / float(output(sender.command(*python, SOURCE, receiver.name, str(size))))


def is_limited(sender, receiver):
    """The bucket starts full, which adds a quarter at most."""
    return rate(sender, receiver) < 1.3 * RATE


def test_a_hosts_limit_holds_in_both_directions_until_it_is_lifted(make_hosts):
    first, second = make_hosts(rate=RATE)
    first.throttle(None)
    assert (is_limited(first, second), is_limited(second, first)) == (True, True)
    second.throttle(None)
    assert not is_limited(first, second)


def test_a_links_limit_spares_the_other_links_and_joins_the_hosts(make_hosts):
    first, second, third = make_hosts(3)
    first.throttle(RATE, second)
    assert (is_limited(first, second), is_limited(second, first)) == (True, True)
    assert not is_limited(first, third)
    first.throttle(RATE)
    assert is_limited(first, third)
    first.throttle(None)
    second.throttle(None, first)
    assert not is_limited(first, second)


def test_bad_limits_are_refused(make_hosts):
    (host,) = make_hosts(1)
    for bad in (0, -1e9, float("nan"), "1Gbit"):
        with pytest.raises(ValueError, match="rate must be bits a second"):
            host.throttle(bad)
    with pytest.raises(ValueError, match="peer must be another host"):
        host.throttle(RATE, host)


def test_nothing_outlives_a_crashed_owner(make_hosts, tmp_path):
    make_hosts(1)
    source = """if True:
        import hvdtest, subprocess, sys
        with hvdtest.simulated_hosts(1) as (host,):
            subprocess.run(host.command("setsid", "-f", "sleep", "600"))
            print(*host.processes(), flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with (
        subprocess.Popen([sys.executable, "-c", source], env=env, **pipes) as owner,
        open(pidfd_open(int(owner.stdout.readline()))) as sleeper,
    ):
        owner.kill()
        assert select.select([sleeper], [], [], 60)[0]
