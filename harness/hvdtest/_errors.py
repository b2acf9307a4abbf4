"""The exceptions that a test can get, and how to tell a failure from its effects on peers."""

from __future__ import annotations

import re
import sys


class PeerStoppedError(RuntimeError):
    """This rank waited for another that had already failed, skipped or left the test.

    `World.gather`, `World.barrier` and checked calls of mpi4py and torch.distributed raise it
    instead of blocking.
    """

    __module__ = "hvdtest"


class CallError(RuntimeError):
    """A call of mpi4py or torch.distributed would deadlock, or disagrees with the other ranks'.

    The test fails even if it catches this. To provoke a library's own error on purpose, mark the
    test with `ranks(check=False)`.
    """

    __module__ = "hvdtest"


class InjectedFaultError(RuntimeError):
    """Raised on the rank where a `Fault("raise", ...)` fires. The test may catch it."""

    __module__ = "hvdtest"


# Gloo and Horovod have no exception type for a lost peer, only these words.
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Broken pipe)|Horovod has been shut down", re.DOTALL
)


_OWN_ABORT = re.compile(r"aborted: the test (did not pass|stopped on rank)")
# Set on the copy of a peer's exception.
COPIED = "_hvdtest_copied"


def is_secondary(error: BaseException) -> bool:
    """Whether `error` says only that another rank went away."""
    peer_lost = getattr(sys.modules.get("hvdlib"), "PeerLostError", PeerStoppedError)
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if isinstance(link, PeerStoppedError | peer_lost) or hasattr(link, COPIED):
            return True
        if isinstance(link, RuntimeError) and _LOST_PEER.search(str(link)):
            return True
        if _OWN_ABORT.search(str(link)) and not isinstance(link, AssertionError):
            return True
        if isinstance(members := getattr(link, "exceptions", None), tuple):
            return all(is_secondary(member) for member in members)
        link = link.__cause__
    return False
