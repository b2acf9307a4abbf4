"""The waits about which ranks have asked the controller, until it answers."""

from __future__ import annotations

from dataclasses import dataclass

from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call


@dataclass(frozen=True)
class Ask:
    rank: int
    wait: c.Wait
    since: float

    @property
    def call(self) -> Call:
        return self.wait.needs[0]


class Asks(dict[tuple[int, int], Ask]):
    """By rank and the serial of the wait."""

    def about(self, rank: int, call: Call) -> Ask | None:
        return next((ask for ask in self.values() if (ask.rank, ask.call) == (rank, call)), None)

    def is_held(self, rank: int, call: Call) -> bool:
        return (ask := self.about(rank, call)) is not None and ask.wait.is_held
