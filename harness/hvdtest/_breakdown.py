"""The ways in which a group is lost or leaves, and how to tell the user."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Literal

import pytest

from hvdtest import _messages as m
from hvdtest import _stacks
from hvdtest._group import Evidence
from hvdtest._names import fold, name_ranks

Kind = Literal["crash", "timeout", "blocked"]


@dataclass(frozen=True)
class Breakdown:
    """Why a group was given up. If `blocked`, the cause is the failure of another rank."""

    kind: Kind
    headline: str
    evidence: Evidence
    notes: tuple[str, ...] = ()


class QuitError(Exception):
    def __init__(self, rank: int, message: m.Quit) -> None:
        super().__init__(f"rank {rank}: {message.reason}")
        self.status = message.status

    def as_pytest_would(self) -> BaseException:
        if self.status is None:
            return KeyboardInterrupt()
        return pytest.exit.Exception(str(self), self.status)


def explain(breakdown: Breakdown) -> list[str]:
    """The paragraphs that say where each rank was."""
    evidence = breakdown.evidence
    paragraphs = [breakdown.headline, *breakdown.notes]
    stacks = {rank: _stacks.readable(dump) for rank, dump in evidence.stacks.items()}
    for stack, ranks in fold(stacks).items():
        if stack:
            paragraphs.append(f"Stack of {name_ranks(ranks)} (most recent call last):\n{stack}")
    for operations, ranks in fold(evidence.pending).items():
        if operations:
            paragraphs.append("\n  ".join([f"Pending on {name_ranks(ranks)}:", *operations]))
    return paragraphs


def describe_deaths(deaths: dict[int, m.Died]) -> str:
    known = {rank: _manner(death) for rank, death in deaths.items() if death.status is not None}
    if not known:
        return f"lost {name_ranks(deaths)}: killed from outside, or by the launcher after MPI_Abort"
    return "; ".join(f"{name_ranks(ranks)} {manner}" for manner, ranks in fold(known).items())


def _manner(death: m.Died) -> str:
    assert death.status is not None
    if death.aborted:
        return f"called MPI_Abort with code {death.status}"
    if death.status >= 0:
        return f"exited with status {death.status}"
    return f"died of signal {-death.status} ({signal.strsignal(-death.status)})"
