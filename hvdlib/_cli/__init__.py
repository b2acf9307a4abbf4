"""The `hvdlib` command."""

from hvdlib._cli.command import main

__all__ = ["main"]
