"""Stands in for Horovod in the children of a process that has called hvdlib.compat.install()."""

import importlib
import sys

from hvdlib.compat import install

del sys.modules["horovod"]
install()
importlib.import_module("horovod")
