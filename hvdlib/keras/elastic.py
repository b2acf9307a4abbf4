"""Elastic training for Keras, with the API of `horovod.keras.elastic`."""

from hvdlib.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hvdlib.keras._progress import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from hvdlib.keras._state import KerasState

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
