"""Runs a function as every rank of a new job, like `jobs.job`.

Importing TensorFlow takes seconds, so one process does that, and the ranks are forked from it. They
have neither started TensorFlow's threads nor imported hvdlib. Taking TensorFlow apart costs a
second, so only a rank that raises or calls `sys.exit` does that.
"""

import atexit
import json
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import inside_rank


class Nursery:
    def __init__(self, folder):
        from jobs.job import clean_environment

        self._folder = folder
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, env=clean_environment(), cwd=folder, **pipes)

    def run(self, program, size=2, statuses=None):
        """What `program(rank)` returned on each rank, or None where it did not return."""
        from jobs.job import _Pickler

        folder = Path(tempfile.mkdtemp(dir=self._folder))
        with open(folder / "program", "wb") as file:
            _Pickler(file).dump(program)
        print(json.dumps([str(folder), size]), file=self._process.stdin, flush=True)
        ended = json.loads(self._process.stdout.readline())
        assert ended == (statuses or [0] * size), (folder / "output").read_text()
        paths = [folder / f"result {rank}" for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    def close(self):
        self._process.communicate()


def serve():
    import tensorflow  # noqa: F401

    for request in sys.stdin:
        folder, size = json.loads(request)
        os.environ.update(HVDLIB_SIZE=str(size), HVDLIB_SECRET=secrets.token_hex())
        ranks = []
        for rank in range(size):
            ranks.append(os.fork())
            if ranks[-1] == 0:
                _become(rank, folder)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks]
        print(json.dumps(statuses), flush=True)
    os._exit(0)


def _become(rank, folder):
    signal.alarm(2 * inside_rank.PATIENCE)  # ends a rank that hangs
    os.chdir(folder)
    os.environ["HVDLIB_RANK"] = str(rank)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    inside_rank.main()
    atexit._run_exitfuncs()
    os._exit(0)
