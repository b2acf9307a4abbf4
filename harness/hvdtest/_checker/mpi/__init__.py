"""Intercepting mpi4py."""
