"""What the matrix needs of a job's ranks."""

from typing import Protocol

from hvdbench._rank.library import Message


class GroupFailure(Exception):
    """The ranks crashed or hung. `output` is the last of what they printed."""

    def __init__(self, summary: str, output: str = "") -> None:
        super().__init__(summary)
        self.output = output


class Group(Protocol):
    losses: int  # How often the ranks were lost, and with them all that they had prepared.

    def ask(self, request: Message) -> list[Message]:
        """Have every rank take a step, and return their replies or raise GroupFailure."""

    def close(self) -> None: ...
