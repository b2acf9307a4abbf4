"""A process in which neither hvdlib nor Horovod can be imported, which loads models on request.

Importing a framework takes seconds, so one such process serves many tests.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

FORBIDDEN = ("hvdlib", "horovod")


class PlainProcessError(Exception):
    pass


class PlainProcess:
    """`ask(name, ...)` calls that function of loading.py there. It starts on first use.

    `framework` is imported at once, while the caller trains. `hidden` cannot be imported either.
    """

    def __init__(self, framework="tensorflow", hidden=()):
        self._command = [sys.executable, __file__, framework, *hidden]
        self._process = None

    def start(self):
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._process = subprocess.Popen(self._command, **streams)

    def ask(self, name, *arguments):
        self.start()
        pickle.dump((name, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            failure, answer = pickle.load(self._process.stdout)
        except EOFError:
            self._log.seek(0)
            raise PlainProcessError(f"it died:\n{self._log.read().decode()}") from None
        if failure:
            print(answer)
            raise PlainProcessError(failure)
        return answer

    def close(self):
        if self._process is not None:
            with self._process, self._log:
                self._process.kill()


@functools.cache
def shared_plain_process():
    """One for all the suites that this process runs."""
    plain_process = PlainProcess()
    atexit.register(plain_process.close)
    return plain_process


def _serve(framework, *hidden):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules.update(dict.fromkeys([*FORBIDDEN, *hidden]))
    sys.path[0] = str(Path(__file__).parents[1])
    from saved_models import loading

    loading.import_module(framework)
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, getattr(loading, name)(*arguments)
        except Exception as error:
            reply = f"{type(error).__name__}: {error}", traceback.format_exc()
        pickle.dump(reply, answers)
        answers.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
