"""What a rank is told about its place in the job."""

import secrets
from collections.abc import Iterator, Mapping

# These describe an enclosing job, and would make a rank take itself for part of that one.
_NOT_INHERITED = ("HVDLIB_OWNER", "HVDLIB_RANKS")


def rank_environments(size: int, inherited: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The environment of each rank of a new one-host job, in rank order."""
    common = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    # Ranks write to pipes, where Python would hold their output back until a buffer fills.
    common.setdefault("PYTHONUNBUFFERED", "1")
    common["HVDLIB_SECRET"] = secrets.token_hex(32)
    for rank in range(size):
        place = {
            "HVDLIB_RANK": rank,
            "HVDLIB_SIZE": size,
            "HOROVOD_RANK": rank,
            "HOROVOD_SIZE": size,
            "HOROVOD_LOCAL_RANK": rank,
            "HOROVOD_LOCAL_SIZE": size,
            "HOROVOD_CROSS_RANK": 0,
            "HOROVOD_CROSS_SIZE": 1,
        }
        yield common | {name: str(value) for name, value in place.items()}
