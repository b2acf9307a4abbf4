"""hvdlib's errors, as classes that torch's handlers catch too."""

import torch.distributed as dist

from hvdlib import _errors
from hvdlib._native import FailureKind


class AbortedError(_errors.HorovodInternalError, dist.DistBackendError):
    pass


class MismatchError(_errors.MismatchError, dist.DistBackendError):
    pass


class PeerLostError(_errors.PeerLostError, dist.DistBackendError):
    pass


class StallError(_errors.StallError, dist.DistBackendError):
    pass


class ArgumentError(ValueError, RuntimeError):
    """torch's backends raise one or the other."""


BY_FAILURE = {
    FailureKind.ABORTED: AbortedError,
    FailureKind.MISMATCH: MismatchError,
    FailureKind.PEER_LOST: PeerLostError,
    FailureKind.STALL: StallError,
}
