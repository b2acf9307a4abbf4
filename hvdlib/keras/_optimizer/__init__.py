"""`DistributedOptimizer`. `wrapper` sets it up, and `step` is what then happens to gradients."""
