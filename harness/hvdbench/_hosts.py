"""Ranks on simulated hosts. Each job has its own, whose counters show only its bytes."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

from hvdbench._environments import Launch
from hvdbench._group import GroupFailure
from hvdtest._hosts import HostsUnavailableError, simulated_hosts


def why_no_hosts() -> str | None:
    try:
        with simulated_hosts(1, ssh=True):
            return None
    except HostsUnavailableError as error:
        return str(error)


def launch_on_hosts(layout: Sequence[int], resources: ExitStack) -> Launch:
    try:
        hosts = resources.enter_context(simulated_hosts(len(layout), ssh=True))
    except HostsUnavailableError as error:
        raise GroupFailure(f"cannot simulate hosts: {error}") from None
    places = ",".join(f"{host.name}:{slots}" for host, slots in zip(hosts, layout, strict=True))
    hvdrun = [sys.executable, "-m", "hvdlib._launcher", "--gloo", "-np", str(sum(layout))]
    command = hosts[0].command(*hvdrun, "-H", places, sys.executable)
    return Launch(command, required={"PATH": hosts.environment()["PATH"]})
