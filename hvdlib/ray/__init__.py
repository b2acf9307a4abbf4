"""Runs a job's ranks as actors on a Ray cluster."""

from hvdlib.ray._executor import RayExecutor

__all__ = ["RayExecutor"]
