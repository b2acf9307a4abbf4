"""Only a thread that waits may sleep. One that polls holds the engine's lock for all it does."""

import ctypes
import platform
import signal
import struct

import numpy as np
import pytest

import hvdlib
from jobs.inside_rank import prctl

pytestmark = pytest.mark.ranks(1)

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
# ppoll, pselect6, nanosleep and clock_nanosleep
SLEEPS = {"x86_64": [271, 270, 35, 230], "aarch64": [73, 72, 101, 115]}.get(platform.machine())


def signal_sleeps_of_this_thread():
    load_call_number, if_equal, give, trap, allow = 0x20, 0x15, 0x06, 0x00030000, 0x7FFF0000
    rules = [(load_call_number, 0, 0, 0)]
    for call in SLEEPS:
        rules += [(if_equal, 0, 1, call), (give, 0, 0, trap)]
    rules.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(rules), ctypes.addressof(code)))


@pytest.mark.skipif(SLEEPS is None, reason="system call numbers unknown here")
def test_polling_a_long_transfer_on_tcp_never_sleeps(launch):
    def program(rank):
        hvdlib.init()
        own = np.ones(4 << 20, "float32")
        if rank == 1:
            for _ in range(11):
                hvdlib.allreduce_(own)
            return None
        sleeps = []
        signal.signal(signal.SIGSYS, lambda *_: sleeps.append(1))
        signal_sleeps_of_this_thread()
        for _ in range(10):
            handle = hvdlib.allreduce_async_(own)
            while not hvdlib.poll(handle):
                pass
            hvdlib.synchronize(handle)
        while_polling = len(sleeps)
        hvdlib.allreduce_(own)
        ctypes.CDLL(None).usleep(1)
        return while_polling, len(sleeps) > while_polling

    assert launch(program, 2, "plain-tcp").succeed()[0] == (0, True)
