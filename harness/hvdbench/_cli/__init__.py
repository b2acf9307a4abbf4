"""The hvdbench command."""

from hvdbench._cli.benchmark import main

__all__ = ["main"]
