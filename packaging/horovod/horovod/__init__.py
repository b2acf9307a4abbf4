"""Horovod's modules, served by hvdlib."""

from hvdlib.compat._finder import become_horovod

become_horovod(__name__)
