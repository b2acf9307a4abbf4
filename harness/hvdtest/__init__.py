"""A pytest plugin that runs a test on several processes and gives it one result.

One *controller* tells the ranks which test to run and merges their reports. Each rank is a
*worker*, which runs the tests, under a *supervisor*, which outlives its crash. Each has a folder
here. `plugin` has the hooks and fixtures, and `_startup` decides which of them a process becomes.

Ranks import this package before pytest starts, hence PYTEST_DONT_REWRITE.
"""

from hvdtest._errors import CallError, InjectedFaultError, PeerStoppedError
from hvdtest._faults import Fault
from hvdtest._sim.gpus import Gpu, SimulatedGpus
from hvdtest._sim.hosts import Host, Hosts, HostsUnavailableError, simulated_hosts
from hvdtest._world import World

__all__ = [
    "CallError",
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
