"""`DistributedOptimizer`, and the parts behind it:

wrapper          the public functions, which check the options and install the rest
step             what happens to gradients: accumulate, reduce, apply
loss_weights     makes up for batches of unequal sizes
replica_check    whether the ranks still have the same weights; `fit_check` is its part in fit()
saved_options    the options, as a saved optimizer holds them
"""

from hvdlib.keras._optimizer.wrapper import DistributedOptimizer, PartialDistributedOptimizer

__all__ = ["DistributedOptimizer", "PartialDistributedOptimizer"]
