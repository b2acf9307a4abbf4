"""The callbacks of `horovod.keras.callbacks`."""

from hvdlib.keras.callbacks._broadcast import BroadcastGlobalVariablesCallback
from hvdlib.keras.callbacks._learning_rate import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from hvdlib.keras.callbacks._metrics import BestModelCheckpoint, MetricAverageCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
