"""Training that goes on when workers are lost or added, with the API of `hvd.elastic`."""

from hvdlib._errors import HostsUpdatedInterrupt
from hvdlib.elastic._run import run
from hvdlib.elastic._state import ObjectState, State

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]
