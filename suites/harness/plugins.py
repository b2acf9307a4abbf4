"""Other people's pytest plugins, which ci/setup puts into .venv/plugins."""

from pathlib import Path

import pytest

PLUGINS = Path(__file__).parents[2] / ".venv/plugins"


def folder(name: str) -> Path:
    """What to put on PYTHONPATH for pytest to find the distribution `name` installed."""
    if not (path := PLUGINS / name).is_dir():
        pytest.fail(f"{name} is not in {PLUGINS}: run ci/setup", pytrace=False)
    return path
