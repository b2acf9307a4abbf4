"""Stands in for Horovod in the children of a process that has called hvdlib.compat.install()."""

from hvdlib.compat import install
from hvdlib.compat._finder import become_horovod

become_horovod(__name__)
install()
