"""`DistributedOptimizer`, and the parts behind it, from the program down:

wrapper, join     the public interface
controller        what happens around step() and zero_grad()
backward          the hooks that autograd calls
arrivals          which gradients a pass has made, and which buckets they fill
sync              the ranks agree on which optimizers need a reduction
reducer           one reduction: each rank's `report`, a common `decision`, then the `buckets`
sparse            the gradients that are in no bucket
steady            native code's turn, while each step is like the last
idle_ranks        ranks that a backward pass has missed
parameters        an optimizer's gradients; `gradient` is the state machine of each
changes           whether the program has written to a gradient
late_check        on a GPU, whether the ranks did so alike, without waiting for the answer
replica_check     whether the ranks still have the same weights
"""

from hvdlib.torch._optimizer.join import join
from hvdlib.torch._optimizer.wrapper import DistributedOptimizer

__all__ = ["DistributedOptimizer", "join"]
