"""What the programs of these tests share. It runs inside a worker, in the job's folder."""

import json
import os
import signal
import time
from pathlib import Path

import hvdlib

NUMBER = int(os.environ["HOROVOD_RANK"])  # Before init, the worker's own.


def log(event, with_place=True, **details):
    with_place = with_place and hvdlib.is_initialized()
    place = {"rank": hvdlib.rank(), "size": hvdlib.size()} if with_place else {}
    own = {"event": event, "worker": NUMBER, "pid": os.getpid(), "time": time.monotonic()}
    with open("log", "a") as file:
        file.write(json.dumps(own | place | details) + "\n")


def die():
    log("death")
    os.kill(os.getpid(), signal.SIGKILL)


def list_hosts(text):
    """For a job whose discovery script is `cat hosts`."""
    Path(f"hosts.{NUMBER}").write_text(text)
    os.replace(f"hosts.{NUMBER}", "hosts")


def await_size(state, size):
    """Commits until the job has that many ranks. The change itself comes as an exception."""
    while hvdlib.size() != size:
        state.commit()
        time.sleep(0.01)  # Leaves the processor to the worker that is starting.
