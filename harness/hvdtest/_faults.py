"""Faults that a test declares."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

Action = Literal["kill", "exit", "stop", "raise", "delay"]
Point = Literal["step", "wait", "init", "shutdown"]


@dataclass(frozen=True)
class Fault:
    """Something that happens to `rank` just before its step number `step`, counted from 0.

    A step is a call of `world.step()`, a call of mpi4py or torch.distributed that communicates, or
    the submission of an hvdlib operation. `at` counts waits, or hvdlib's inits or shutdowns,
    instead. A blocking call is a step and then a wait.

    Actions: "kill" sends SIGKILL; "exit" ends the process with `code` and no clean-up; "stop"
    freezes it, for `seconds` or for good; "raise" raises `InjectedFaultError`; "delay" sleeps
    for `seconds`.
    """

    action: Action
    _: KW_ONLY
    rank: int
    step: int = 0
    at: Point = "step"
    seconds: float | None = None
    code: int = 1

    def __post_init__(self) -> None:
        for name, choices in (("action", get_args(Action)), ("at", get_args(Point))):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"Fault: {name} is {value!r}, not one of {', '.join(choices)}")
        for name in ("rank", "step", "code"):
            if type(value := getattr(self, name)) is not int or value < 0:
                raise ValueError(f"Fault: {name} is {value!r}, not an integer from 0 up")
        if self.seconds is None:
            if self.action == "delay":
                raise ValueError("Fault: a delay needs seconds=")
        elif self.action not in ("delay", "stop"):
            raise ValueError(f"Fault: seconds= applies to delay and stop, not to {self.action}")
        elif not (isinstance(self.seconds, int | float) and 0 < self.seconds < math.inf):
            raise ValueError(f"Fault: seconds is {self.seconds!r}, not a positive number")

    def __str__(self) -> str:
        return f"{self.action} rank {self.rank} at {self.at} {self.step}"


def is_fatal(fault: Fault) -> bool:
    """Whether the rank takes no further part in the test."""
    return fault.action in ("kill", "exit") or (fault.action == "stop" and fault.seconds is None)
