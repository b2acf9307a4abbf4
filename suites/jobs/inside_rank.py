"""What the ranks of a `FunctionJob` use to keep in step without hvdlib, and to place faults."""

import atexit
import ctypes
import json
import mmap
import os
import pickle
import secrets
import signal
import sys
import time
from pathlib import Path

from _hvdbase.launchers import find_launchers

# Only tells a prompt end from a hang, and is below hvdlib's own default limits.
PATIENCE = 40
libc = ctypes.CDLL(None, use_errno=True)
_handlers = []


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a shell's background job
    launchers = find_launchers(os.environ)
    rank = int(os.environ.get(launchers[0].rank_variable, 0)) if launchers else 0
    post(f"pid {rank}", os.getpid())
    # A test's helpers arrive by the name that pytest gave their module, `suites.*`. The checkout
    # comes last, so that its source does not hide an installed hvdlib.
    sys.path.append(str(Path(__file__).parents[2]))
    program = pickle.loads(Path("program").read_bytes())
    post(f"result {rank}", program(rank))


def serve_forks():
    """The main program of a `ForkServer`."""
    for request in sys.stdin:
        folder, size = json.loads(request)
        os.environ.update(HVDLIB_SIZE=str(size), HVDLIB_SECRET=secrets.token_hex())
        ranks = []
        for rank in range(size):
            ranks.append(os.fork())
            if ranks[-1] == 0:
                _become_rank(rank, folder)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks]
        print(json.dumps(statuses), flush=True)
    os._exit(0)


def _become_rank(rank, folder):
    signal.alarm(2 * PATIENCE)  # ends a rank that hangs
    os.chdir(folder)
    os.environ["HVDLIB_RANK"] = str(rank)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    main()
    atexit._run_exitfuncs()
    os._exit(0)


def post(name, value=None):
    draft = Path(f"draft of {name}")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(name)


def until(condition, what):
    end = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.002)


def fetch(name):
    """Waits until some process of the job has posted it."""
    until(Path(name).exists, name)
    return pickle.loads(Path(name).read_bytes())


def await_output(phrase):
    until(lambda: phrase in Path("output").read_text(), repr(phrase))


def _thread_states(rank):
    try:
        tasks = list(Path(f"/proc/{fetch(f'pid {rank}')}/task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return set()
    lines = [caught((task / "stat").read_text) for task in tasks]
    return {line.rpartition(")")[2].split()[0] for line in lines if isinstance(line, str)}


def await_death(rank):
    until(lambda: _thread_states(rank) <= {"Z", "X"}, f"the end of rank {rank}")


def await_stop(rank):
    until(lambda: _thread_states(rank) == {"T"}, f"rank {rank} to stop")


def send(rank, number):
    os.kill(fetch(f"pid {rank}"), number)


def await_submission():
    """Waits until another thread of this rank has an operation in flight."""
    from hvdlib._core.harness_api import pending_operations

    until(pending_operations, "an operation")


def caught(function, *arguments, **options):
    """The exception that the call raises, or else its result."""
    try:
        return function(*arguments, **options)
    except (Exception, KeyboardInterrupt) as error:
        return error


def next_line():
    """How hvdlib names the line after the caller's."""
    frame = sys._getframe(1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno + 1}"


def when_half_written(array, action):
    """Calls `action` from within the instruction that first writes to the middle of `array`.

    That page is made read-only, and the fault's handler restores it. In a job of three, the middle
    lies in the share that rank 1 reduces.
    """
    page = ctypes.c_void_p((array.ctypes.data + array.nbytes // 2) & -mmap.PAGESIZE)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(_):
        libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
        libc.signal(signal.SIGSEGV, None)
        action()

    _handlers.append(handler)
    libc.signal(signal.SIGSEGV, handler)
    if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ) != 0:
        raise OSError(ctypes.get_errno(), "mprotect failed")


def path_taken(*values):
    """Tells the paths apart by whether a run of one of these float32 values is in the segment."""
    import numpy

    runs = [numpy.full(256, value, "float32").tobytes() for value in values]
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:hvdlib" in line]
    if not spans:
        return "no shared memory"
    contents = (ctypes.string_at(int(a, 16), int(b, 16) - int(a, 16)) for a, b in spans)
    return "staged" if any(run in data for data in contents for run in runs) else "cma"


def prctl(option, first, second=0):
    if libc.prctl(option, first, second, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
