"""A relay between a worker and a launcher that speaks PMI (MPICH, Intel MPI, MVAPICH, Slurm).

MPI_Abort asks such a launcher to end the job, which it does at once, closing the terminal's pipes
before a word of the report is written. The supervisor therefore relays the worker's PMI socket and
holds that one request back. MPI_Abort may then return, as it expects to be killed; the request is
left unread in the socket, where the worker sees it before it reports anything more.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading

# PMI-1 commands are lines. PMI-2 commands follow a six-character length.
_ABORT = re.compile(rb"(?:^|\n|^[ \d]{6})cmd=abort\b(?:.*?exitcode=(-?\d+))?")
_INIT = b"cmd=init pmi_version=1"
_FINALIZE = b"cmd=finalize\n"
_FINALIZE_TIMEOUT = 1.0
_LONGEST = 1 << 16


class Relay:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._launcher = socket.socket(fileno=os.dup(descriptor))
        self._worker, self._far_end = socket.socketpair()
        self._owes_finalize = False
        self.sockets = [self._launcher, self._worker]  # Those that are still to be read.

    @classmethod
    def open(cls) -> Relay | None:
        """Call before the fork, and then `become_worker` or `become_supervisor`."""
        try:
            return cls(int(os.environ["PMI_FD"]))
        except (KeyError, ValueError, OSError):
            return None

    def become_worker(self) -> None:
        os.dup2(self._far_end.fileno(), self._descriptor)
        self._launcher.close()
        self._far_end.close()

    def halt_if_aborted(self) -> None:
        """In the worker. Waits for the supervisor's SIGKILL."""
        with contextlib.suppress(OSError):
            if _ABORT.search(self._worker.recv(_LONGEST, socket.MSG_PEEK | socket.MSG_DONTWAIT)):
                threading.Event().wait()

    def become_supervisor(self) -> None:
        self._far_end.close()
        os.close(self._descriptor)

    def forward(self, source: socket.socket) -> int | None:
        """Pass on what `source` has to read, or return the code of an abort.

        PMI is request and response, so a request arrives whole and a send never waits for long.
        """
        data = b""
        with contextlib.suppress(OSError):
            data = source.recv(_LONGEST, socket.MSG_PEEK)
        abort = _ABORT.search(data) if source is self._worker else None
        if abort or not data:
            self.sockets.remove(source)
            return int(abort[1] or 1) if abort else None
        if source is self._worker and data.startswith((_INIT, _FINALIZE)):
            self._owes_finalize = data.startswith(_INIT)
        with contextlib.suppress(OSError):
            source.recv(len(data))
            (self._launcher if source is self._worker else self._worker).sendall(data)
        return None

    def finalize_for_worker(self) -> None:
        """Finalize for a worker that could not, or the launcher would replace our exit status."""
        if self._owes_finalize:
            with contextlib.suppress(OSError):
                self._launcher.settimeout(_FINALIZE_TIMEOUT)
                self._launcher.sendall(_FINALIZE)
                self._launcher.recv(_LONGEST)
