"""Jobs whose ranks are forked from a process that has already imported a slow module.

Importing TensorFlow takes seconds, so one process does that. Its forks have neither started
TensorFlow's threads nor imported hvdlib. Taking TensorFlow apart costs a second, so only a rank
that raises or calls `sys.exit` does that.
"""

import json
import subprocess
import sys

from jobs.job import Job, clean_environment, results_in, write_program


class ForkServer(Job):
    def __init__(self, folder, module):
        source = f"import {module}; from jobs.inside_rank import serve_forks; serve_forks()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__(folder, [([sys.executable, "-c", source], clean_environment())], **pipes)

    def run(self, program, size=2, statuses=None):
        """What `program(rank)` returned on each rank, or None where it did not return."""
        folder = write_program(self.folder, program)
        print(json.dumps([str(folder), size]), file=self.process.stdin, flush=True)
        ended = json.loads(self.process.stdout.readline())
        assert ended == (statuses or [0] * size), (folder / "output").read_text()
        return results_in(folder, size)
