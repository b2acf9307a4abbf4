"""Elastic training for Keras, with the API of `horovod.keras.elastic`."""

from hvdlib.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hvdlib.keras._state import KerasState
from hvdlib.keras.callbacks._elastic import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)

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
