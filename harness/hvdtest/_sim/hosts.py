"""Simulated hosts on one machine: namespaces whose veth pairs meet on a bridge.

A host has its own network, hostname, processes, /etc/hosts and /dev/shm, and shares all other
files. The bridge is in a namespace too, so the machine's own network is neither changed nor
reachable. No namespace has a name: each lasts as long as a *holder*, a process that reads a pipe
from this one. However this process ends, the holders end, and the kernel removes everything else.

Hosts repeat each other's pids, after which programs such as Open MPI name temporary files. TMPDIR
is therefore the host's own /dev/shm.
"""

from __future__ import annotations

import contextlib
import numbers
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from _hvdbase.syscalls import pidfd_open, pidfd_send_signal

_TOOLS_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_TIMEOUT = 60
_LOWEST_RATE, _HIGHEST_RATE = 10**5, 10**12
_BURST_SECONDS = 1e-3
_LEAST_BURST = 96 << 10  # A smaller bucket would cut up TCP's 64 KiB packets, at the CPU's cost.
_QUEUE_BYTES = 16 << 20  # Deep enough that a limit delays packets, and drops none.
_HOLD = "read -r pid _ </proc/self/stat; {setup}\necho $pid; trap '' CHLD; exec cat"
_HOST_SETUP = """
hostname {name}
mount -t proc proc /proc
mount -t tmpfs shm /dev/shm
mount --bind {folder}/hosts /etc/hosts
mount -t sysfs sysfs {folder}/sys
for part in class/net devices/virtual/net; do mount --bind {folder}/sys/$part /sys/$part; done
ip link set lo up
"""
_SSHD_CONFIG = """
HostKey "{folder}/key"
AuthorizedKeysFile "{folder}/key.pub"
Port {port}
AddressFamily inet
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv "HOME={folder}" TMPDIR=/dev/shm
"""
_SSH_CONFIG = """
IdentityFile "{folder}/key"
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile "{folder}/known_hosts"
GlobalKnownHostsFile /dev/null
UpdateHostKeys no
KexAlgorithms curve25519-sha256
"""


class HostsUnavailableError(Exception):
    """This machine cannot simulate hosts. The message says why."""


def _tool(name: str, package: str) -> str:
    if found := shutil.which(name, path=_TOOLS_PATH):
        return found
    raise HostsUnavailableError(f"{name} is not installed (Debian's package {package})")


def _run(command: Sequence[str], text: str = "") -> None:
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=_TIMEOUT)
    if done.returncode:
        raise HostsUnavailableError(f"{shlex.join(command)} failed: {done.stderr.strip()}")


def _hold(stack: contextlib.ExitStack, unshare: Sequence[str], setup: str = ":") -> int:
    """Starts a holder, and returns its pid as this process sees it."""
    holder = stack.enter_context(
        subprocess.Popen(
            [*unshare, "bash", "-ec", _HOLD.format(setup=setup)],
            env={"PATH": _TOOLS_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
    )
    assert holder.stdout is not None
    if not (pid := holder.stdout.readline()):
        raise HostsUnavailableError(f"cannot make namespaces: {holder.communicate()[1].strip()}")
    return int(pid)


def _enter(pid: int, *kinds: str) -> list[str]:
    user = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return [_tool("nsenter", "util-linux"), f"--target={pid}", *user, *kinds]


def _ip(pid: int, *commands: str) -> None:
    _run([*_enter(pid, "--net"), _tool("ip", "iproute2"), "-batch", "-"], "\n".join(commands))


def _checked_rate(rate: object) -> int | None:
    if rate is None:
        return None
    if not (isinstance(rate, numbers.Real) and _LOWEST_RATE <= float(rate) <= _HIGHEST_RATE):
        raise ValueError(f"rate must be bits a second from 1e5 to 1e12, or None; got {rate!r}")
    return round(float(rate))


def _shape(pid: int, device: str, rate: int | None, to_addresses: Mapping[str, int]) -> None:
    """Limits all that a device sends to `rate`, and what it sends to some addresses further."""

    def burst(bits: int) -> int:
        return max(_LEAST_BURST, int(bits / 8 * _BURST_SECONDS))

    def add_class(parent: str, number: int, least: int, most: int) -> str:
        return (
            f"class add dev {device} parent {parent} classid 1:{number} htb quantum 65536 "
            f"rate {least}bit ceil {most}bit burst {burst(least)} cburst {burst(most)}"
        )

    # Deleting fails unless there is a queue.
    commands = [f"qdisc replace dev {device} root handle 9: pfifo", f"qdisc del dev {device} root"]
    add_root = f"qdisc add dev {device} root handle 1:"
    if to_addresses:  # tbf has no classes. htb's borrow from their parent, up to their ceilings.
        whole = rate or _HIGHEST_RATE
        commands += [f"{add_root} htb default 2", add_class("1:", 1, whole, whole)]
        commands.append(add_class("1:1", 2, _LOWEST_RATE, whole))
        for number, (address, most) in enumerate(to_addresses.items(), 3):
            commands.append(add_class("1:1", number, _LOWEST_RATE, most))
            match = f"u32 match ip dst {address}/32 flowid 1:{number}"
            commands.append(f"filter add dev {device} parent 1: protocol ip prio 1 {match}")
    elif rate:
        commands.append(f"{add_root} tbf rate {rate}bit burst {burst(rate)} limit {_QUEUE_BYTES}")
    _run([*_enter(pid, "--net"), _tool("tc", "iproute2"), "-batch", "-"], "\n".join(commands))


class Host:
    """One of the hosts that `simulated_hosts` creates.

    Attributes:
        name: Its hostname, such as `host0`, which resolves to `address` on every host.
        address: Its IPv4 address on the first network.
        addresses: Its address on each network. `addresses[n]` belongs to the interface `eth{n}`.
    """

    def __init__(self, name: str, addresses: Sequence[str], holder: int, switch: int) -> None:
        self.name = name
        self.addresses = tuple(addresses)
        self.address = addresses[0]
        self._holder = holder
        self._switch = switch
        self._namespace = os.readlink(f"/proc/{holder}/ns/pid")
        self._pidfd = pidfd_open(holder)
        self._rate: int | None = None
        self._link_rates: dict[Host, int] = {}

    def __repr__(self) -> str:
        return self.name

    def command(self, *words: str | os.PathLike[str]) -> list[str]:
        """Returns a command line that runs `words` on this host, for use with `subprocess`.

        The command runs in the caller's folder and environment. Without `words`, the result is a
        prefix to which you can append a command.

        The process that you start stays outside the host. It passes on the exit status, but no
        signals. To signal a process on the host, find its pid with `processes`.
        """
        enter = shlex.join(_enter(self._holder, "--net", "--uts", "--mount", "--pid"))
        return [
            "sh",
            "-c",
            f'exec {enter} env -C "$PWD" TMPDIR=/dev/shm "$@"',
            "sh",
            *(os.fspath(w) for w in words),
        ]

    def processes(self) -> dict[int, list[str]]:
        """Returns this host's command lines, keyed by pids that the caller can signal."""
        found = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != self._holder and os.readlink(f"/proc/{pid}/ns/pid") == self._namespace:
                    words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:-1]
                    found[pid] = list(map(os.fsdecode, words))
        return {pid: words for pid, words in found.items() if words}

    def sent_bytes(self, interface: str = "eth0") -> int:
        """Returns how many bytes this host has sent on `interface`, headers included."""
        return self._counters(interface)[8]

    def received_bytes(self, interface: str = "eth0") -> int:
        """Returns how many bytes this host has received on `interface`, headers included."""
        return self._counters(interface)[0]

    def cut(self) -> None:
        """Silently drops every packet to or from this host, until `mend`. Interfaces stay up."""
        _ip(self._switch, *(f"link set dev {port} nomaster" for port in self._ports()))

    def mend(self) -> None:
        """Reconnects this host after `cut`."""
        ports = enumerate(self._ports())
        _ip(self._switch, *(f"link set dev {port} master bridge{n}" for n, port in ports))

    def throttle(self, rate: float | None, peer: Host | None = None) -> None:
        """Limits each interface to `rate` bits a second in each direction, headers included.

        The limit is a token bucket that holds 1 ms of traffic, and at least 96 KiB. A single
        message below that size is not delayed. It needs the kernel's `tbf` queue, or `htb` with
        `peer`.

        Args:
            rate: From 1e5 to 1e12, or `None` to lift the limit.
            peer: Limit only the traffic between this host and that one.
        """
        bits = _checked_rate(rate)
        if peer is None:
            self._rate = bits
            for port in self._ports():
                _shape(self._switch, port, bits, {})
            self._limit_sending()
            return
        if not isinstance(peer, Host) or peer is self or peer._switch != self._switch:
            raise ValueError(f"peer must be another host of {self.name}'s network; got {peer!r}")
        for sender, receiver in ((self, peer), (peer, self)):
            sender._link_rates.pop(receiver, None)
            if bits:
                sender._link_rates[receiver] = bits
            sender._limit_sending()

    def kill(self) -> None:
        """Simulates a power cut: every process dies, and no peer sees a connection close."""
        self.cut()
        pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _close(self) -> None:
        # Closing its pipe is not enough if a fork of this process holds a copy.
        with contextlib.suppress(ProcessLookupError):
            pidfd_send_signal(self._pidfd, signal.SIGKILL)
        os.close(self._pidfd)

    def _ports(self) -> list[str]:
        return [f"{self.name}-{n}" for n in range(len(self.addresses))]

    def _limit_sending(self) -> None:
        for n in range(len(self.addresses)):
            links = {peer.addresses[n]: rate for peer, rate in self._link_rates.items()}
            _shape(self._holder, f"eth{n}", self._rate, links)

    def _plug_in(self) -> None:
        outside, inside = [], []
        for n, (port, address) in enumerate(zip(self._ports(), self.addresses, strict=True)):
            outside.append(f"link add name {port} type veth peer name eth{n} netns {self._holder}")
            outside.append(f"link set dev {port} master bridge{n} up")
            inside += [f"address add {address}/24 dev eth{n}", f"link set dev eth{n} up"]
        _ip(self._switch, *outside)
        _ip(self._holder, *inside)

    def _counters(self, interface: str) -> list[int]:
        for line in Path(f"/proc/{self._holder}/net/dev").read_text().splitlines():
            name, _, counts = line.partition(":")
            if name.strip() == interface:
                return list(map(int, counts.split()))
        raise ValueError(f"{self.name} has no interface {interface!r}")


class Hosts(list[Host]):
    """The list of `Host` objects that `simulated_hosts` yields.

    Attributes:
        folder: The temporary folder that holds their keys and configuration.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def environment(self, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
        """Returns a copy of `inherited` in which `ssh` can reach these hosts.

        With `ssh=True`, the first `ssh` on its `PATH` knows their keys and never reads `~/.ssh`.
        """
        return {**inherited, "PATH": f"{self.folder}/bin:{inherited.get('PATH', os.defpath)}"}

    def mpich(self, slots: Sequence[int], mpirun: str = "mpirun") -> list[str]:
        """Returns an MPICH command line that runs on these hosts. Append your program to it.

        It needs `ssh=True`. A plain `mpirun` would notice that the hosts share a kernel, and
        bypass the simulated network.

        Args:
            slots: The number of ranks on each host.
            mpirun: The name or path of MPICH's `mpirun`.
        """
        places = ",".join(f"{host.name}:{n}" for host, n in zip(self, slots, strict=False) if n)
        return self[0].command(
            *(mpirun, "-launcher", "ssh", "-launcher-exec", f"{self.folder}/bin/ssh"),
            *("-genv", "UCX_TLS", "tcp,self", "-genv", "UCX_NET_DEVICES", "eth0"),
            *("-hosts", places, "-np", str(sum(slots))),
        )

    def _serve_ssh(self, port: int) -> None:
        sshd, ssh = _tool("sshd", "openssh-server"), _tool("ssh", "openssh-client")
        if os.geteuid():
            raise HostsUnavailableError("sshd cannot separate privileges unless it is run by root")
        key = self.folder / "key"
        _run([_tool("ssh-keygen", "openssh-client"), "-qN", "", "-t", "ed25519", "-f", str(key)])
        (self.folder / "known_hosts").write_text("* " + key.with_suffix(".pub").read_text())
        (self.folder / "sshd_config").write_text(_SSHD_CONFIG.format(folder=self.folder, port=port))
        (self.folder / "ssh_config").write_text(_SSH_CONFIG.format(folder=self.folder))
        client = shlex.join([ssh, "-F", f"{self.folder}/ssh_config"])
        (self.folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        (self.folder / "bin/ssh").chmod(0o700)
        # sshd becomes a daemon before it binds, so only its log tells when it listens.
        start = (
            "mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd; mkfifo /run/log; "
            '"$0" -D -e -f "$1" >/run/log 2>&1 </dev/null & exec </run/log; '
            'while read -r line; do case $line in "Server listening"*) '
            "exec 3<&0; cat <&3 >/dev/null 2>&1 & exit; esac; echo $line >&2; done; exit 1"
        )
        for host in self:
            _run(host.command("sh", "-ec", start, sshd, self.folder / "sshd_config"))


@contextlib.contextmanager
def simulated_hosts(
    count: int,
    *,
    ssh: bool = False,
    ssh_port: int = 22,
    networks: int = 1,
    rate: float | None = None,
) -> Iterator[Hosts]:
    """A context manager that creates hosts from Linux namespaces, and yields them as `Hosts`.

    Each host has its own network, hostname, processes and `/dev/shm`, which is its `TMPDIR`. The
    hosts share all other files, the kernel and the cores, and can reach only each other. They are
    removed, with everything that runs on them, when the block or this process ends.

    It needs `iproute2`, and works without pytest.

    Args:
        count: The number of hosts. They are named `host0`, `host1` and so on.
        ssh: Run a real sshd on each host. This needs `openssh-server` and root.
        ssh_port: The port on which sshd listens.
        networks: The number of separate networks. Each host has an interface on each.
        rate: Limit every host to this many bits a second, as `Host.throttle` does.

    Raises:
        HostsUnavailableError: This machine lacks a tool or a permission.

    Example::

        with simulated_hosts(2) as hosts:
            subprocess.run(hosts[1].command("hostname"), check=True)
    """
    _checked_rate(rate)
    unshare = _tool("unshare", "util-linux")
    _tool("ip", "iproute2")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdtest-hosts-")))
        for part in ("bin", "sys"):
            (folder / part).mkdir()
        plan = {f"host{h}": [f"10.77.{n}.{h + 1}" for n in range(networks)] for h in range(count)}
        names = "".join(f"{addresses[0]} {name}\n" for name, addresses in plan.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        switch = _hold(stack, [unshare, *(["--map-root-user"] if os.geteuid() else []), "--net"])
        stack.callback(os.kill, switch, signal.SIGKILL)
        _ip(switch, *(f"link add name bridge{n} up type bridge" for n in range(networks)))
        isolate = [
            *_enter(switch, "--net"),
            unshare,
            "--net",
            "--uts",
            "--mount",
            "--pid",
            "--fork",
        ]
        hosts = Hosts(folder)
        for name, addresses in plan.items():
            setup = _HOST_SETUP.format(name=name, folder=shlex.quote(str(folder)))
            hosts.append(host := Host(name, addresses, _hold(stack, isolate, setup), switch))
            stack.callback(host._close)
            host._plug_in()
            if rate is not None:
                host.throttle(rate)
        if ssh:
            hosts._serve_ssh(ssh_port)
        yield hosts
