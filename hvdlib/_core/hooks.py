"""Callbacks that outlive any one job, through which the layers above the core follow it."""

from collections.abc import Callable
from typing import Any

# Hears "init", "submit", "wait" and "shutdown" just before each. See `harness_api.observe`.
observer: Callable[[str], None] | None = None

# Called after the active runtime or its process sets have changed, for code that cannot ask Python.
runtime_listeners: list[Callable[[], None]] = []

# Each hears of every rank or size that is read: how to read it again, and what it is now.
query_listeners: list[Callable[[Callable[[], Any], Any], None]] = []
