"""The errors that hvdlib raises."""

from __future__ import annotations

from collections.abc import Iterable

# How often in a row an elastic run starts over after a failure that the program may have caused.
MOST_RESETS_WITHOUT_PROGRESS = 3


class HorovodInternalError(RuntimeError):
    """A collective failed. `ranks` lists the ranks that the message is about."""

    __module__ = "hvdlib"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(HorovodInternalError):
    """The ranks in `ranks` disagree about an operation. It did not run; the job stays usable."""

    __module__ = "hvdlib"


class DivergenceError(MismatchError):
    """The ranks in `ranks` do not all hold the same `parameter`, a weight or a learning rate.

    `gap` is the largest difference, which arose between the two numbers of `steps` taken.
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
    """The operation needs the ranks in `ranks`, which have shut down, failed or died."""

    __module__ = "hvdlib"


class StallError(HorovodInternalError):
    """A wait for the ranks in `ranks` could not end. The job is over until the next `init`."""

    __module__ = "hvdlib"


class DeviceError(RuntimeError):
    """The ranks in `ranks` cannot be given a GPU of their own. Trying again will not help."""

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
