"""Turns the processes of a job into connected ranks, each with a native session."""
