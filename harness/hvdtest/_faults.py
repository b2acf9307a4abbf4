"""Faults that a test declares."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

Action = Literal["kill", "exit", "stop", "raise", "delay"]
Point = Literal["step", "wait", "init", "shutdown"]


@dataclass(frozen=True)
class Fault:
    """A failure to inject into one rank, for the `faults` argument of the `ranks` marker.

    The test fails if the fault never fires. If the fault removes its rank (a kill, an exit or an
    endless stop), the other ranks decide the result. Such a test runs on new processes without
    MPI, because an MPI launcher would kill the survivors.

    Args:
        action: `"kill"` sends SIGKILL. `"exit"` calls `os._exit(code)`. `"stop"` sends SIGSTOP,
            for `seconds` or until the other ranks have finished the test's body. `"raise"` raises
            `InjectedFaultError`. `"delay"` sleeps for `seconds`.
        rank: The rank that it happens to.
        step: The fault fires just before this event, counted from 0. Events in the setup of class,
            module and session fixtures are not counted.
        at: The kind of event to count. `"step"` counts calls of `World.step`, sends, receives and
            collectives of mpi4py and torch.distributed, and submissions of hvdlib operations.
            `"wait"` counts calls such as `Wait`, `Work.wait` and hvdlib's `synchronize`. A blocking
            call of mpi4py or hvdlib, or a blocking collective of torch, is a step and then a wait.
            `"init"` and `"shutdown"` count those calls of hvdlib.
        seconds: The length of a `"delay"`, which requires it, or of a `"stop"`.
        code: The exit status for `"exit"`.

    At a wait, hvdlib's operation is already in flight. If `"raise"` fires there in a blocking call,
    the call completes the operation before it raises.

    Example::

        @pytest.mark.ranks(3, faults=[Fault("kill", rank=1, step=0)])
        def test_survivors(world):
            world.step()
            assert world.gather(world.rank) == [0, None, 2]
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
