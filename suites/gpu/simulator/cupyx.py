"""The real `cupyx.distributed`, which is Python alone, on the stand-in for CuPy."""

import sys
from pathlib import Path
from types import SimpleNamespace

__path__ = [str(Path(__file__).parents[3] / ".venv/cuda/cupyx")]
sys.modules["cupyx.scipy"] = SimpleNamespace(sparse=SimpleNamespace(issparse=lambda _: False))
