"""`hvdlib.empty` arrays in forked processes: nobody's is freed by another, and none is leaked."""

import os
import resource
import signal
from multiprocessing import Pipe

import numpy as np
import pytest

import hvdlib
from hvdlib import _native
from jobs.inside_rank import PATIENCE, until

pytestmark = pytest.mark.ranks(1)

MIB = 1 << 20


def filled(value):
    array = hvdlib.empty(MIB, "uint8")
    array[:] = value
    return array


def mebibytes_in_heap():
    return os.fstat(_native.heap_descriptor()).st_blocks * 512 // MIB


def overwrite_what_is_free():
    return [filled(99) for _ in range(3)]


class Child:
    """A forked process that carries out orders on its copy of `arrays`."""

    def __init__(self, arrays):
        self._link, theirs = Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            self._link.close()
            try:
                while True:
                    theirs.send(self._obey(theirs.recv(), arrays, theirs))
            finally:
                os._exit(0)
        theirs.close()

    @staticmethod
    def _obey(order, arrays, link):
        if order == "free":
            arrays.pop()
        elif order == "allocate":
            overwrite_what_is_free()
        elif order == "write":
            arrays[0][:] = 5
        elif order == "close descriptors":
            os.closerange(3, link.fileno())
            os.closerange(link.fileno() + 1, 1024)
        elif order == "daemonize" and os.fork() != 0:
            arrays.clear()
            os._exit(0)
        elif order == "fork and free" and os.fork() != 0:
            arrays.clear()
            os.wait()
        elif order == "exit":
            os._exit(0)
        elif order == "exec":
            os.execvp("sleep", ["sleep", str(4 * PATIENCE)])
        return [np.unique(array).tolist() for array in arrays]

    def ask(self, order="read"):
        self._link.send(order)
        return self._link.recv()

    def tell(self, order):
        self._link.send(order)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


@pytest.fixture
def run(launch):
    return lambda program: launch(lambda _: program(), 1, "alone").succeed(2 * PATIENCE)


@pytest.mark.parametrize("end", ["exit", "exec", "free", "kill"])
def test_a_child_keeps_what_its_parent_frees_until_it_is_done_with_it(run, end):
    def program():
        arrays = [filled(7)]
        child = Child(arrays)
        child.ask("close descriptors")
        arrays.clear()
        overwrite_what_is_free()
        assert (child.ask(), mebibytes_in_heap()) == ([[7]], 1)
        child.kill() if end == "kill" else child.tell(end)
        until(lambda: mebibytes_in_heap() == 0, "the memory to come back")
        if end != "kill":
            child.kill()

    run(program)


def test_a_parent_keeps_what_its_child_frees_and_both_see_writes(run):
    def program():
        arrays = [filled(1), filled(2)]
        child = Child(arrays)
        later = filled(3)
        for order in ("write", "free", "free", "allocate"):
            child.ask(order)
        child.kill()
        assert [np.unique(array).tolist() for array in (*arrays, later)] == [[5], [2], [3]]
        arrays.clear()
        assert mebibytes_in_heap() == 1

    run(program)


@pytest.mark.parametrize("how", ["daemonize", "fork and free"])
def test_a_grandchild_keeps_what_both_its_ancestors_free(run, how):
    def program():
        arrays = [filled(7)]
        child = Child(arrays)
        child.ask(how)
        if how == "daemonize":
            os.waitpid(child.pid, 0)
        # Its end shows that the collector has run since the others freed theirs.
        marker = [filled(8)]
        sibling = Child(marker)
        arrays.clear()
        marker.clear()
        sibling.kill()
        until(lambda: mebibytes_in_heap() < 2, "the sibling's memory to come back")
        overwrite_what_is_free()
        assert child.ask() == [[7]]
        child.tell("exit")
        until(lambda: mebibytes_in_heap() == 0, "the memory to come back")

    run(program)


def test_each_array_waits_only_for_the_children_that_have_it(run):
    def program():
        arrays = [filled(1)]
        first = Child(arrays)
        arrays.append(filled(2))
        second = Child(arrays)
        arrays.clear()
        third = Child(arrays)
        filled(3)
        assert (second.ask(), mebibytes_in_heap()) == ([[1], [2]], 2)
        second.kill()
        overwrite_what_is_free()
        assert (first.ask(), mebibytes_in_heap()) == ([[1]], 1)
        first.kill()
        until(lambda: mebibytes_in_heap() == 0, "the memory to come back")
        third.kill()

    run(program)


def test_many_forks_use_up_neither_memory_nor_descriptors(run):
    def program():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        for value in range(50):
            arrays = [filled(value)]
            assert mebibytes_in_heap() == 1
            child = Child(arrays)
            arrays.clear()
            assert child.ask() == [[value]]
            child.kill()

    run(program)
