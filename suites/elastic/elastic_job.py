"""An elastic job as the tests see it: a real hvdrun, and the events that its workers log."""

import json
import sys
import textwrap
import time
from pathlib import Path

from jobs.job import Job, clean_environment, tool

PATIENCE = 240
DISCOVERY = ["--host-discovery-script", "cat hosts"]
REPLACING = ["--blacklist-cooldown-range", "0", "0"]
_PRELUDE = """
import os, signal, sys
import numpy as np
import hvdlib
from elastic.worker import NUMBER, await_size, die, list_hosts, log
"""


class ElasticJob(Job):
    def __init__(self, folder, source, *flags, hosts=None, wrap=list, env=None, python=()):
        self.folder = Path(folder)
        (self.folder / "program.py").write_text(_PRELUDE + textwrap.dedent(source))
        for name in ("log", "output"):
            (self.folder / name).write_text("")
        if hosts is not None:
            (self.folder / "hosts").write_text(hosts)
        env = (env or clean_environment()) | {"OMP_NUM_THREADS": "1"}
        command = [tool("hvdrun"), *map(str, flags), sys.executable, *python, "program.py"]
        super().__init__(folder, [(wrap(command), env)])

    def events(self, name=None):
        lines = (self.folder / "log").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if name in (None, event["event"])]

    def column(self, name, *keys):
        return [tuple(event[key] for key in keys) for event in self.events(name)]

    def await_events(self, name, count):
        deadline = time.monotonic() + PATIENCE
        while len(self.events(name)) < count:
            assert self.process.poll() is None, self.output[-5000:]
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output[-5000:]
        return self
