"""The kinds of message between an elastic job's workers and hvdrun. Their fields are in brackets.

The job runs in *generations*, each with its own ranks and its own `init`.
"""

from enum import StrEnum, auto


class FromWorker(StrEnum):
    WAITING = auto()  # It has left its generation, if any, for the next (failure, progressed).
    ENTERED = auto()  # It has entered `elastic.run`.
    TRAINING = auto()  # It begins an attempt at the training function.
    SYNCED = auto()  # It holds the training state.
    DONE = auto()  # The training function has returned.
    MISMATCH = auto()  # The program is at fault, so trying again is no use (error).


class ToWorker(StrEnum):
    ASSIGNMENT = auto()  # It is a member of a new generation (members, slots, address, late).
    BROKEN = auto()  # A member of its generation is lost, or has left.
    CHANGED = auto()  # Workers are waiting to join or to leave.
    FINISHED = auto()  # The training function has returned on all members.
    DISMISSED = auto()  # It is not needed any more, and should exit.
    ENDED = auto()  # hvdrun has given the job up (reason).
