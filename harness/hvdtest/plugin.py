"""The hooks and fixtures that pytest loads. They are inert until a test or launcher asks for ranks.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from hvdtest import _marker, _settings, _startup
from hvdtest import _pytest_internals as internals
from hvdtest._integrations import junit, torch_distributed
from hvdtest._sim.gpus import SimulatedGpus
from hvdtest._world import SingleProcessWorld, World

__all__ = ["simulated_gpus", "world"]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    _settings.add_options(parser)
    # Loaded through a conftest file's `pytest_plugins`, which is too late for the next hook.
    if internals.conftest_modules(pluginmanager):
        _settings.add_size_option(parser)


# Outermost: before output is captured, and before a conftest file can initialise MPI.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    yield from _startup.load_conftests(early_config, parser, args)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _marker.DESCRIPTION)
    config.stash[_settings.SETTINGS] = _settings.read_settings(config)


def pytest_sessionstart(session: pytest.Session) -> None:
    _settings.release_size_option(internals.parser_of(session.config))
    if _settings.RANK_WORLD not in session.config.stash:
        junit.label_output(session.config)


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
    if _settings.RANK_WORLD in config.stash or config.pluginmanager.has_plugin(
        _settings.RANK_COLLECTION
    ):
        return
    if other := config.stash.get(_startup.LEFT_TO, None):
        if item := next(filter(_marker.asks_for_hvdtest, session.items), None):
            raise pytest.UsageError(
                f"{item.nodeid} needs hvdtest, which leaves a launcher's ranks to {other} unless "
                "it is asked not to. Add `ranks_launcher = auto` to the ini file, or "
                f"`ranks_emulate = {other}` if the suite uses that plugin too"
            )
    elif not config.option.collectonly:
        _send_to_ranks(session)


def _send_to_ranks(session: pytest.Session) -> None:
    has_sizes = session.config.stash[_settings.SETTINGS].sizes
    if not (has_sizes or any(map(_marker.asks_for_hvdtest, session.items))):
        return
    described = {item: _marker.describe(item) for item in session.items}
    cases = {
        item: case
        for item, case in described.items()
        if (case.problem or not case.spec.is_ordinary) and not _marker.is_always_skipped(item)
    }
    if cases:
        from hvdtest._controller.controller import Controller
        from hvdtest._controller.local_collection import LocalCollection

        controller = Controller(session)
        unrun = {case for item, case in described.items() if item not in cases}
        controller.plan(list(described.values()), unrun)
        session.config.pluginmanager.register(
            LocalCollection(controller, cases), "hvdtest-local-collection"
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    """A test of `ranks(1, 2)` calls `init_process_group()` at size 1 too."""
    if _settings.RANK_WORLD in item.config.stash or not _marker.asks_for_hvdtest(item):
        return (yield)
    stores = torch_distributed.Stores({})
    stores.install()
    try:
        return (yield)
    finally:
        stores.uninstall()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    codes = pytest.ExitCode
    if session.exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED):
        session.exitstatus = session.config.stash.get(_settings.EXIT_STATUS, session.exitstatus)


@pytest.fixture(scope="session")
def world(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> World:
    """The ranks that run this test, as an `hvdtest.World`.

    It has `rank`, `size`, `comm`, `tmp_path`, `gather()`, `barrier()` and `step()`.
    """
    if _settings.RANK_WORLD in pytestconfig.stash:
        return World(pytestconfig.stash[_settings.RANK_WORLD])
    backend = SingleProcessWorld(tmp_path_factory)
    pytestconfig.pluginmanager.register(backend)
    return World(backend)


@pytest.fixture
def simulated_gpus(
    world: World, tmp_path_factory: pytest.TempPathFactory
) -> Generator[SimulatedGpus]:
    """A simulated CUDA driver on each rank, as an `hvdtest.SimulatedGpus`.

    It has `install()`, `touched()`, `initialized` and `uuid()`. It needs a C compiler (`cc` or
    `$CC`), but no GPU or CUDA toolkit. Request it as an argument or with `usefixtures`, since
    `getfixturevalue` comes too late to replace the driver.
    """
    with pytest.MonkeyPatch.context() as patch:
        yield SimulatedGpus(world, tmp_path_factory.mktemp("gpus") / "contexts", patch)


@pytest.fixture(name=_marker.VARIANT_FIXTURE)
def _variant() -> None:
    """Carries the size and seed of a test that runs several times."""
