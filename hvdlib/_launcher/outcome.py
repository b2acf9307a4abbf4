"""How a job ended, and whom to blame."""

import signal
from dataclasses import dataclass, field

from _hvdbase.ranks import name_ranks


@dataclass
class Exit:
    rank: int
    code: int  # Negative for a signal, as in subprocess.
    forced: bool  # The launcher had begun to end the ranks.
    stderr_tail: bytes = b""
    lost: str = ""  # What became of it, if the launcher saw no exit.

    @property
    def status(self) -> int:
        return self.code if self.code >= 0 else 128 - self.code

    @property
    def reports_a_lost_peer(self) -> bool:
        """An exit status cannot tell. TensorFlow's errors hold the name too."""
        return b"PeerLostError" in self.stderr_tail

    def __str__(self) -> str:
        if self.lost:
            return self.lost
        if self.code < 0:
            return f"was killed by {_signal_name(-self.code)}"
        cause = " after losing a peer" if self.reports_a_lost_peer else ""
        return f"exited with status {self.code}{cause}"


@dataclass
class History:
    exits: list[Exit] = field(default_factory=list)  # In the order seen.
    interrupted_by: int | None = None  # Set only if the signal came before any failure.
    write_errors: list[str] = field(default_factory=list)
    lost_output: bool = False  # Some reached neither hvdrun's own output nor a file.
    given_up: str = ""  # Why the launcher ended the job.
    is_elastic: bool = False  # The exits then bear the numbers of workers.


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _name(history: History, exits: list[Exit]) -> str:
    ranks = name_ranks(each.rank for each in exits)
    return ranks.replace("rank", "worker") if history.is_elastic else ranks


def summarize(history: History) -> tuple[int, list[str]]:
    """The launcher's exit status and closing messages."""
    failed = [each for each in history.exits if each.code != 0 and not each.forced]
    forced = [each for each in history.exits if each.forced]
    status, messages = int(history.lost_output), list(history.write_errors)
    if forced:
        messages.append(f"ended {_name(history, forced)}, which did not exit in time")
    if history.interrupted_by is not None:
        if failed or forced or not history.exits:
            status = 128 + history.interrupted_by
            messages.append(f"the job was interrupted by {_signal_name(history.interrupted_by)}")
    elif history.given_up:
        status = failed[0].status if failed else 1
        messages.append(f"the job has ended: {history.given_up}")
    elif failed:
        # A rank that raises leaves the job well before its process ends, so the peers that lose
        # it can exit sooner than it does.
        first = next((each for each in failed if not each.reports_a_lost_peer), failed[0])
        finished = [each for each in history.exits if each.code == 0 and not each.forced]
        if first.reports_a_lost_peer and finished:
            messages.append(f"{_name(history, finished)} exited with status 0")
        status = first.status
        messages.append(f"{_name(history, [first])} failed first: it {first}")
    return status, messages
