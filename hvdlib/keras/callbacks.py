"""The callbacks of `horovod.keras.callbacks`."""

from hvdlib.keras._broadcast import BroadcastGlobalVariablesCallback
from hvdlib.keras._checkpoint import BestModelCheckpoint
from hvdlib.keras._learning_rate import LearningRateScheduleCallback, LearningRateWarmupCallback
from hvdlib.keras._metrics import MetricAverageCallback

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
