"""`SyncBatchNorm`, its allreduces, and the check that the ranks are in the same layer."""
