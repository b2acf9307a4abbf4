"""The checker of mpi4py's and torch.distributed's calls.

`mpi` and `torch` intercept a rank's calls, `recording` logs and holds them, and `analysis` judges
the logs in the controller.
"""
