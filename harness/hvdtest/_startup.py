"""Deciding, before pytest has read its command line, what part this process plays."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from hvdtest import _pytest_internals as internals
from hvdtest import _settings
from hvdtest._emulation import originals
from hvdtest._settings import INSTALLER, RANK_COLLECTION
from hvdtest._shared import rank_identity

if TYPE_CHECKING:
    from hvdtest._worker.session import Worker

# Set when hvdtest leaves a launched job to another plugin, to that plugin's name.
LEFT_TO = pytest.StashKey[str]()
# Options with which pytest runs no session.
_INFORMATIVE = ("help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


def load_conftests(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """The body of a wrapper of `pytest_load_initial_conftests`."""
    size_option = _settings.peek_at_size_option(config, parser, args)
    known = config.known_args_namespace
    if emulated := _settings.early(config, "ranks_emulate"):
        originals.install(emulated, config, parser)
    is_child = originals.is_child_of_other_plugin(os.environ)
    worker = None if is_child else _join_launched_job(config, asked=size_option is not None)
    if worker is not None:
        with worker.reporting_errors():
            yield
        _settings.add_size_option(parser)
        return
    sizes = size_option or _settings.early(config, "ranks")
    is_launched = config.pluginmanager.has_plugin(RANK_COLLECTION)
    is_rank = config.pluginmanager.has_plugin(INSTALLER)
    wants_ranks = sizes not in ("", "1") and not is_child and not is_rank
    if not (is_launched or wants_ranks) or any(getattr(known, n, None) for n in _INFORMATIVE):
        yield
        _settings.add_size_option(parser)
        return

    from hvdtest._controller.groups.processes import Invocation
    from hvdtest._controller.rank_collection import RankCollection
    from hvdtest._integrations.conftest_hooks import tolerated

    invocation = Invocation(config.invocation_params.args, config.invocation_params.dir)
    loaded = False
    with tolerated():
        yield
        loaded = True
    _settings.add_size_option(parser)
    if not loaded:
        # The ranks will tell if it fails there too. Its options and ini keys are for them to check.
        unknown = parser.parse_known_and_unknown_args(args)[1]
        args[:] = [
            argument for argument in args if not (argument in unknown and argument[:1] == "-")
        ]
        for name in internals.unknown_ini_keys(config):
            parser.addini(name, argparse.SUPPRESS)
    if not is_launched and _settings.has_own_sizes(parser, given=size_option is not None):
        config.pluginmanager.register(RankCollection(invocation), RANK_COLLECTION)


def _join_launched_job(config: pytest.Config, *, asked: bool) -> Worker | None:
    try:
        identity = rank_identity.unclaimed(os.environ)
        # `python -m mpi4py.futures` runs the program on rank 0 alone.
        if identity is None or identity.size == 1 or "mpi4py.futures" in sys.orig_argv:
            return None
        other_plugin = originals.find_loaded(config.pluginmanager)
        if other_plugin and not (asked or _settings.is_configured(config)):
            config.stash[LEFT_TO] = other_plugin
            return None
        from hvdtest._boot import enter_launched_job

        return enter_launched_job(config, identity)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(f"hvdtest cannot join the launcher's job: {error}") from error
