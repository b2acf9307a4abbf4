"""Lets the framework allocate what an asynchronous call gathers on a GPU.

The size is known only once the ranks have matched, when the program may be busy elsewhere. The
peers cannot wait until it comes back.
"""

from __future__ import annotations

import threading
import weakref

from hvdlib._native import Session

_CHECK_SECONDS = 0.2  # for the end of the job

_served: weakref.WeakSet[Session] = weakref.WeakSet()


def serve(session: Session) -> None:
    """Call this before such a call is submitted."""
    if session not in _served:
        threading.Thread(target=_run, args=[session], name="hvdlib-results", daemon=True).start()
        _served.add(session)


def _run(session: Session) -> None:
    while not session.has_ended():
        session.serve_gpu_results(_CHECK_SECONDS)
