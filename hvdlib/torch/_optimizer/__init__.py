"""`DistributedOptimizer`, and the parts behind it.

`gradient` has the state machine, `contract` says what a reduced gradient counts for when it is
reduced again, and `idle_ranks` deals with ranks that a backward pass has missed.
"""

from hvdlib.torch._optimizer.join import join
from hvdlib.torch._optimizer.wrapper import DistributedOptimizer, Wrapper

__all__ = ["DistributedOptimizer", "Wrapper", "join"]
