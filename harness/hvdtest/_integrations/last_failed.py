"""`--lf` and `--ff` for tests whose ids differ by rank: pytest remembers only the one reported."""

from __future__ import annotations

from collections.abc import Mapping

import pytest


def _key(rank: int, size: int) -> str:
    return f"hvdtest/ids/{size}-{rank}"


def remember(config: pytest.Config, ids: Mapping[int, Mapping[str, str]]) -> None:
    """In the controller. `ids` has, for each rank, its own id for each one that is reported."""
    if (cache := getattr(config, "cache", None)) is None:
        return
    for rank, own in ids.items():
        known = cache.get(key := _key(rank, len(ids)), {})
        differing = {shown: name for shown, name in {**known, **own}.items() if shown != name}
        if differing != known:
            cache.set(key, differing)


def translate(config: pytest.Config, rank: int, size: int) -> None:
    """On a rank, before it collects."""
    if plugin := config.pluginmanager.get_plugin("lfplugin"):
        own = config.cache.get(_key(rank, size), {})
        plugin.lastfailed = {
            _like(nodeid, own.get(str(nodeid))): failed
            for nodeid, failed in plugin.lastfailed.items()
        }


def _like(nodeid: object, text: str | None) -> object:
    """pytest 9.2 has a class for ids."""
    return nodeid if text is None else getattr(nodeid, "parse", str)(text)
