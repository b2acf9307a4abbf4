"""The hooks and fixtures that pytest loads. They rest until a test or launcher asks for ranks.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from hvdtest import _identity, _marker, _settings
from hvdtest._gpus import SimulatedGpus
from hvdtest._world import OnlySeat, World

__all__ = ["simulated_gpus", "world"]


def pytest_addoption(parser: pytest.Parser) -> None:
    _settings.add_options(parser)


# Outermost: before output is captured, and before a conftest file can initialise MPI.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    try:
        identity = _identity.unclaimed(os.environ)
        if identity is not None and identity.size > 1:
            from hvdtest._boot import enter_launched_job

            enter_launched_job(early_config, identity)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(f"hvdtest cannot join the launcher's job: {error}") from error
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _marker.DESCRIPTION)
    config.stash[_settings.SETTINGS] = _settings.read_settings(config)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    _marker.parametrize(metafunc)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(collector, pytest.Class):
        report.result[:] = _marker.expand_unittest(report.result)
    return report


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if _settings.SEAT in config.stash or config.option.collectonly:
        return
    cases = {
        item: case
        for item in session.items
        if not item.get_closest_marker("skip")
        and ((case := _marker.describe(item)).problem or not case.spec.is_ordinary)
    }
    if cases:
        from hvdtest._plain import Plain

        config.pluginmanager.register(Plain(session, cases), "hvdtest-plain")


@pytest.fixture(scope="session")
def world(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> World:
    """The ranks that run this test: rank, size, comm, tmp_path, gather(), barrier(), step()."""
    if _settings.SEAT in pytestconfig.stash:
        return World(pytestconfig.stash[_settings.SEAT])
    seat = OnlySeat(tmp_path_factory)
    pytestconfig.pluginmanager.register(seat)
    return World(seat)


@pytest.fixture
def simulated_gpus(
    world: World, tmp_path_factory: pytest.TempPathFactory
) -> Generator[SimulatedGpus]:
    """A stand-in CUDA driver: install(layout), touched(), initialized, uuid(number)."""
    with pytest.MonkeyPatch.context() as patch:
        yield SimulatedGpus(world, tmp_path_factory.mktemp("gpus") / "contexts", patch)


@pytest.fixture(name=_marker.VARIANT_FIXTURE)
def _variant() -> None:
    """Carries the size and seed of a test that runs several times."""
