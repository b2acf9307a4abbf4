"""A toy with the part of Horovod's API that the reproductions use, and one fault of choice.

Its ranks are threads that hold one lock except while they wait. A hang is therefore a fact, not a
timeout: every unfinished rank waits for something that is not so. Only the control without a fault
turns that into an error, as a library with stall detection would.
"""

import collections
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from regressions.reproduction import outcome_of, verdict_of

FAULTS = {
    "shutdown spreads": "one rank's shutdown uninitialises all",
    "anonymous loss": "the error about a lost peer does not say which",
    "shutdown drops work": "a shutdown fails what the peers have not yet waited for",
    "one counter": "every call in the process advances the number in automatic names",
    "no call sites": "unnamed operations pair up wherever they were called",
    "no checks": "ranks do not compare what they submit",
    "no stall detection": "nothing notices that all ranks wait",
    "type as name": "an object's default name is that of its type",
    "kind in name": "operations of different kinds never meet",
    "one namespace": "automatic names are strings that a program could choose",
    "name overwrites": "a second operation under one name replaces the first",
    "names ignore sets": "a name in flight is taken in every process set",
    "sets by id": "a ProcessSet is only its id, whichever init gave it",
    "sets survive": "shutdown keeps the table of process sets",
    "one life": "shutdown releases something that init cannot get again",
}


class HorovodInternalError(RuntimeError):
    pass


class Hang(BaseException):
    """Unwinds a rank past the program's handlers."""


class ProcessSet:
    def __init__(self, ranks):
        self.ranks = sorted(ranks)
        self.process_set_id = self.life = None


@dataclass
class Operation:
    key: tuple
    label: str
    members: list[int]
    offers: dict  # by rank: (signature, value)


class Network:
    """What the ranks share. `turn` guards all of it."""

    def __init__(self, size):
        self.size = size
        self.turn = threading.Condition()
        self.operations = collections.defaultdict(list)  # by key, oldest first
        self.departed = collections.defaultdict(list)  # ranks, by life
        self.posted = {}
        self._awaited = {}
        self._stuck = set()

    def wait(self, number, ready):
        """False if it can never be."""
        self._awaited[number] = ready
        self.turn.notify_all()
        while number not in self._stuck and not ready():
            if len(self._awaited) == self.size and not any(r() for r in self._awaited.values()):
                self._stuck.update(self._awaited)
                self.turn.notify_all()
            else:
                self.turn.wait()
        del self._awaited[number]
        return number not in self._stuck

    def finish(self, number):
        self._awaited[number] = lambda: False
        self.turn.notify_all()


class Control:
    """One rank's `hvd`."""

    Sum = 1
    HorovodInternalError = HorovodInternalError
    ProcessSet = ProcessSet

    def __init__(self, network, number, fault):
        self._network, self._number, self._fault = network, number, fault
        self._life = self._calls = 0
        self._sets = []

    def init(self, process_sets=()):
        if self._life and self._fault == "one life":
            raise HorovodInternalError("the transport has been finalised")
        self._life += 1
        self._sets = self._sets or [list(range(self._network.size))]
        self._unnamed = collections.Counter()
        self._in_flight = {}
        for process_set in process_sets:
            self.add_process_set(process_set)

    def shutdown(self):
        self._network.departed[self._life].append(self._number)
        if self._fault != "sets survive":
            self._sets = []

    def rank(self):
        self._require_init()
        return self._number

    def size(self):
        self._require_init()
        return self._network.size

    def add_process_set(self, process_set):
        if process_set.ranks in self._sets:
            raise ValueError(f"the set {process_set.ranks} exists already")
        process_set.process_set_id, process_set.life = len(self._sets), self._life
        self._sets.append(process_set.ranks)
        return process_set

    def allreduce(self, tensor, **options):
        return self.synchronize(self.allreduce_async(tensor, **options))

    def allreduce_async(self, tensor, *, op, name=None, process_set=None):
        return self._submit("allreduce", tensor, name, process_set)

    def broadcast(self, tensor, root_rank, name=None):
        return self._collect(self._submit("broadcast", tensor, name))[root_rank]

    def broadcast_object(self, obj, root_rank=0):
        name = type(obj).__name__ if self._fault == "type as name" else None
        return self.broadcast(np.array(obj, object), root_rank, name).item()

    def alltoall(self, tensor):
        if len(tensor) % self.size():
            self._calls += 1
            raise ValueError("the length does not divide by the number of ranks")
        parts = self._collect(self._submit("alltoall", tensor, None)).values()
        return np.concatenate([np.split(part, self.size())[self._number] for part in parts])

    def synchronize(self, handle):
        return sum(self._collect(handle).values())

    def _require_init(self):
        departed = self._network.departed[self._life]
        if self._number in departed or (departed and self._fault == "shutdown spreads"):
            raise ValueError("not initialised")

    def _set_id(self, process_set):
        if process_set is None:
            return 0
        if process_set.life != self._life and self._fault != "sets by id":
            raise ValueError("the process set belongs to an earlier init")
        if self._number not in self._sets[process_set.process_set_id]:
            raise ValueError("this rank is not in the process set")
        return process_set.process_set_id

    def _submit(self, kind, tensor, name, process_set=None):
        self._require_init()
        set_id = self._set_id(process_set)
        self._calls += 1
        signature = {"kind": kind, "shape": tensor.shape}
        label = name
        if name is None:
            self._unnamed[set_id] += 1
            count = self._calls if self._fault == "one counter" else self._unnamed[set_id]
            label = f"noname.{count}"
            if self._fault != "no call sites":
                signature["call site"] = _call_site()
        if self._fault == "kind in name":
            label = f"{kind}.{label}"
        key = (self._life, set_id, label, name is None and self._fault != "one namespace")
        for other in self._in_flight.values():
            if other.key == key and self._fault == "name overwrites":
                other.offers[self._number] = (signature, tensor)
                return other
            if other.key == key or (other.label == label and self._fault == "names ignore sets"):
                raise ValueError(f"the name {label!r} is already in flight")
        queue = self._network.operations[key]
        if all(self._number in operation.offers for operation in queue):
            queue.append(Operation(key, label, self._sets[set_id], {}))
        operation = next(operation for operation in queue if self._number not in operation.offers)
        operation.offers[self._number] = (signature, tensor)
        self._in_flight[key] = operation
        return operation

    def _collect(self, operation):
        """Each member's value, by rank."""
        departed = self._network.departed[self._life]

        def missing():
            return set(operation.members) - set(operation.offers)

        def lost():
            needed = operation.members if self._fault == "shutdown drops work" else missing()
            return [number for number in departed if number in needed]

        if not self._network.wait(self._number, lambda: lost() or not missing()):
            if self._fault is None:
                raise HorovodInternalError(f"stalled in {operation.label!r}")
            raise Hang(f"hang in {operation.label!r}")
        del self._in_flight[operation.key]
        if lost():
            who = "a peer" if self._fault == "anonymous loss" else f"rank {lost()[0]}"
            raise HorovodInternalError(f"{who} shut down")
        offers = sorted(operation.offers.items())
        for aspect in offers[0][1][0] if self._fault != "no checks" else ():
            sides = [signature.get(aspect) for _, (signature, _) in offers]
            if len(set(sides)) > 1:
                raise HorovodInternalError(f"ranks differ in {aspect}: {sides}")
        return {number: value for number, (_, value) in offers}


def _call_site():
    frame = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_lineno


def run_on_control(case, fault):
    """The verdict. `fault` is a key of FAULTS, or None."""
    if fault is not None and fault not in FAULTS:
        raise ValueError(f"the control has no fault {fault!r}")
    network = Network(case.size)

    def post(name, value=None):
        network.posted[name] = value

    def run_rank(number):
        def fetch(name):
            if not network.wait(number, lambda: name in network.posted):
                raise Hang(f"hang until {name!r} is posted")
            return network.posted[name]

        rank = SimpleNamespace(number=number, tensor=np.array, post=post, fetch=fetch)
        with network.turn:
            try:
                return outcome_of(case.program, Control(network, number, fault), rank)
            except Hang as hang:
                return str(hang)
            finally:
                network.finish(number)

    with ThreadPoolExecutor(case.size) as pool:
        return verdict_of(pool.map(run_rank, range(case.size)))
