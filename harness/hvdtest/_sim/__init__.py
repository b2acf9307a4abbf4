"""Simulated hardware: GPUs, and hosts on a network."""
