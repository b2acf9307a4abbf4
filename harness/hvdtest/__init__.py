"""A pytest plugin that runs a test on several processes and gives it one result.

Ranks import this package before pytest starts, hence PYTEST_DONT_REWRITE.
"""

from hvdtest._errors import InjectedFaultError, PeerStoppedError
from hvdtest._faults import Fault
from hvdtest._sim.gpus import Gpu, SimulatedGpus
from hvdtest._sim.hosts import Host, Hosts, HostsUnavailableError, simulated_hosts
from hvdtest._world import World

__all__ = [
    "Fault",
    "Gpu",
    "Host",
    "Hosts",
    "HostsUnavailableError",
    "InjectedFaultError",
    "PeerStoppedError",
    "SimulatedGpus",
    "World",
    "simulated_hosts",
]
