"""Runs Horovod programs unchanged: call `install()`, or use `python -m hvdlib.compat train.py`."""

from hvdlib.compat._finder import install

__all__ = ["install"]
