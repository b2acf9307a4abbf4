"""The errors that hvdlib raises."""

from __future__ import annotations

from collections.abc import Iterable

# How often in a row an elastic run starts over after a failure that the program may have caused.
MOST_RESETS_WITHOUT_PROGRESS = 3


class HorovodInternalError(RuntimeError):
    """A collective failed. This is the base class of the errors that involve other ranks.

    Attributes:
        ranks: The ranks that the message is about, in ascending order.
    """

    __module__ = "hvdlib"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(HorovodInternalError):
    """The ranks disagree about an operation, for example about its shape or dtype.

    The operation did not run, and the job stays usable. `ranks` lists the members of the process
    set, the joined ranks that the operation needs, or the two ends of a message.
    """

    __module__ = "hvdlib"


class DivergenceError(MismatchError):
    """The ranks hold different values of a weight or a learning rate.

    The job stays usable, so a program can broadcast its state and go on.

    Attributes:
        ranks: The ranks that were compared.
        parameter: The name of the weight or learning rate.
        gap: The largest difference. It is NaN if only checksums of gradients were compared.
        steps: Two step counts. The difference arose between them.
    """

    __module__ = "hvdlib"

    def __init__(
        self,
        message: str = "",
        ranks: Iterable[int] = (),
        parameter: str = "",
        gap: float = 0.0,
        steps: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__(message, ranks)
        self.parameter, self.gap, self.steps = parameter, gap, steps


class PeerLostError(HorovodInternalError):
    """The operation needs a rank that has shut down, failed or died.

    `ranks` lists the lost ranks. Process sets that do not include them stay usable. A host counts
    as lost once it has been silent for `HVDLIB_LINK_TIMEOUT_SECONDS`.

    Peers learn of a killed rank before the kernel has freed its memory. That needs `close_range`
    (Linux 5.9) or `unshare`, so they learn of it later in a sandbox that forbids both. A rank that
    dumps core is reported once the dump is written.
    """

    __module__ = "hvdlib"


class StallError(HorovodInternalError):
    """The ranks are deadlocked, or a wait has run past its time limit.

    `ranks` lists the ranks that were waited for. The job is over. To restart it, call `shutdown`
    and then `init`.
    """

    __module__ = "hvdlib"


class DeviceError(RuntimeError):
    """A rank cannot be given a GPU of its own. Trying again will not help.

    Attributes:
        ranks: The ranks that the message is about, in ascending order.
    """

    __module__ = "hvdlib"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class HostsUpdatedInterrupt(RuntimeError):
    """Workers are waiting to join an elastic job or to leave it. `elastic.run` catches this."""

    __module__ = "hvdlib.elastic"

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ")
    except Exception:  # its __str__ is the program's
        return type(error).__name__
