"""What the matrix needs of a contender's ranks."""

from typing import Protocol

from hvdbench._worker import Message


class GroupFailure(Exception):
    """The ranks crashed or hung. `output` is the last of what they printed."""

    def __init__(self, summary: str, output: str = "") -> None:
        super().__init__(summary)
        self.output = output


class Group(Protocol):
    def ask(self, request: Message) -> list[Message]:
        """Have every rank take a step, and return their replies or raise GroupFailure."""

    def close(self) -> None: ...
