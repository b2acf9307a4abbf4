"""Ranks that a backward pass has missed.

Such a rank is ahead in its program: it waits in `synchronize()`, in `step()` or in one of the
program's collectives, and takes part in the others' reductions from there. Whatever its program was
to do to their results, such as clipping or discarding them, it has already done, to nothing. So
its own copies of reduced gradients never count while another rank's are more recent, and it gets
the others' before it steps.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from _hvdbase.ranks import name_ranks
from hvdlib._errors import HorovodInternalError, MismatchError, PeerLostError, StallError
from hvdlib.torch._optimizer.report import Recency, Report, Stage

if TYPE_CHECKING:
    from hvdlib.torch._optimizer.reducer import Reducer

_ADVICE = "if backward() can miss the model on some ranks, call synchronize() first"


class IdleState:
    """What this rank has missed in one process set."""

    def __init__(self) -> None:
        self.missed: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._postponed: HorovodInternalError | None = None

    def recency(self, reducer: Reducer, stage: Stage, is_due: bool) -> Recency:
        in_pass = stage is Stage.BACKWARD and is_due
        return Recency(not in_pass, reducer in self.missed, int(stage))

    def note_synchronized(self, reducers: Iterable[Reducer]) -> None:
        """All ranks have run the same passes, so none of this rank's can have come too early."""
        for reducer in reducers:
            if reducer.steady is not None:
                reducer.steady.contributed = False
                continue
            for gradient in reducer.gradients:
                if gradient.result is not None:
                    gradient.result.contributed = False

    def answer(self, take_part: Callable[[], Iterable[Reducer]]) -> bool:
        """Takes part in a sync from within another collective's wait. Returns whether it can again.

        An exception would end that wait, and with it the job. A failed reduction does not concern
        that collective, so its error is kept for the call that needs the gradients.
        """
        self._postponed = None
        try:
            # The program may be evaluating, and gradients that are made in that mode are no use.
            with torch.inference_mode(False), torch.no_grad():
                self.missed.update(take_part())
        except (PeerLostError, StallError):  # The wait ends in the same error.
            return False
        except HorovodInternalError as error:
            self._postponed = error.with_traceback(None)
        return True

    def raise_postponed(self) -> None:
        error, self._postponed = self._postponed, None
        if error is not None:
            raise error

    def forget_postponed(self) -> None:
        """The program has given up the gradients that the error was about."""
        self._postponed = None


def current_ranks(reports: Mapping[int, Report]) -> list[int]:
    """The ranks whose copies of the reduced gradients are the most recent."""
    in_pass = [rank for rank, report in reports.items() if not report.recency.is_outside_pass]
    lowest = min(report.recency for report in reports.values())
    return in_pass or [rank for rank, report in reports.items() if report.recency == lowest]


def refuse_shifted_passes(reports: Mapping[int, Report], index: int, up_to_date: list[int]) -> None:
    """A rank's second pass is reduced with the others' first, if its own first missed the model.

    That is harmless while passes only add up, but not if the program does anything between them.
    """
    if not any(report.passed[index] for report in reports.values()):
        return
    kept = _ranks_keeping(reports, index, up_to_date)
    if kept and (dropped := [rank for rank in up_to_date if _has_discarded(reports[rank], index)]):
        raise _uneven_discard(dropped, kept)
    edited = [r for r in kept if reports[r].passed[index] and reports[r].held[index].changed]
    out_of_step = [r for r in kept if r not in up_to_date or reports[r].recency.missed]
    if edited and out_of_step and any(r not in out_of_step for r in edited):
        name = reports[edited[0]].parameters[index]
        raise MismatchError(
            f"the reduced gradient of {name} was changed between two backward passes, one of which "
            f"missed {name_ranks(out_of_step)}; {_ADVICE}",
            {*edited, *out_of_step},
        )


def refuse_uneven_discard(reports: Mapping[int, Report], up_to_date: list[int]) -> None:
    """Single gradients may be left out of a step, but all of them only on all ranks."""
    indices = {index for report in reports.values() for index in report.held}
    kept = sorted(
        {rank for index in indices for rank in _ranks_keeping(reports, index, up_to_date)}
    )
    dropped = [
        rank
        for rank in up_to_date
        if rank not in kept and any(_has_discarded(reports[rank], index) for index in indices)
    ]
    if kept and dropped:
        raise _uneven_discard(dropped, kept)


def _ranks_keeping(reports: Mapping[int, Report], index: int, up_to_date: list[int]) -> list[int]:
    """The ranks that expect the result of a pass to be used by the next step."""
    return [
        rank
        for rank, report in reports.items()
        if (held := report.held.get(index)) is not None
        and not (held.stepped or held.is_zero)
        and (held.contributed or (rank in up_to_date and not held.filled))
    ]


def _has_discarded(report: Report, index: int) -> bool:
    if (held := report.held.get(index)) is None:
        return index in report.discarded
    return held.is_zero and not (held.stepped or held.filled)


def _uneven_discard(dropped: list[int], kept: list[int]) -> MismatchError:
    return MismatchError(
        f"zero_grad() on {name_ranks(dropped)} discarded reduced gradients that {name_ranks(kept)} "
        "kept. (Zeroing or removing all of them counts as that call.) "
        f"Discard them on all ranks; {_ADVICE}",
        dropped + kept,
    )
