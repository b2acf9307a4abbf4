"""Every private API of pytest that hvdtest uses. Look here first when a new pytest breaks it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO, TypeGuard

import pytest
from _pytest import python
from _pytest._code.code import ExceptionChainRepr, ReprEntryNative, ReprFileLocation, ReprTraceback
from _pytest.junitxml import xml_key as JUNIT_WRITER
from _pytest.mark.structures import get_unpacked_marks
from _pytest.scope import Scope
from _pytest.unittest import TestCaseFunction

__all__ = [
    "JUNIT_WRITER",
    "ExceptionChainRepr",
    "ReprEntryNative",
    "ReprFileLocation",
    "ReprTraceback",
]

# Options and ini keys.


def parser_of(config: pytest.Config) -> pytest.Parser:
    return config._parser


def option_destination(parser: pytest.Parser, flag: str) -> str | None:
    """The attribute in which `flag` is stored, or `None` if there is no such option."""
    options = (o for group in (parser._anonymous, *parser._groups) for o in group.options)
    return next((option.dest for option in options if flag in option.names()), None)


def forget_option(parser: pytest.Parser, flag: str) -> None:
    """Let `flag` be added again without a conflict."""
    if hasattr(parser, "optparser"):
        parser.optparser._option_string_actions.pop(flag, None)


def ini_help(parser: pytest.Parser, name: str) -> str | None:
    """The help text of an ini key, or `None` if it is not registered."""
    return parser._inidict[name][0] if name in parser._inidict else None


def ini_value(config: pytest.Config, name: str) -> Any:
    """As `getini`, but of any type, and not cached: a conftest file may yet redefine the key."""
    try:
        value = config.getini(name)
    except (TypeError, pytest.UsageError):  # A number or a list, in pytest's native TOML table.
        value = config._inicfg[name].value
    config._inicache.pop(name, None)
    return value


def unknown_ini_keys(config: pytest.Config) -> Iterable[str]:
    return config._get_unknown_ini_keys()


def conftest_modules(pluginmanager: pytest.PytestPluginManager) -> Collection[ModuleType]:
    return pluginmanager._conftest_plugins


def basetemp(config: pytest.Config) -> Path:
    factory: pytest.TempPathFactory = config._tmp_path_factory  # type: ignore[attr-defined]
    return factory.getbasetemp()


# Items and fixtures.

# The name differs between versions of pytest.
_CallSpec: Any = getattr(python, "CallSpec", None) or vars(python)["CallSpec2"]


class _UnittestVariant(TestCaseFunction):
    """pytest does not parametrise unittest methods, and finds them by the item's name."""

    def _getinstance(self) -> Any:
        assert self.cls is not None
        return self.cls(self.originalname)


def is_unittest_method(node: object) -> TypeGuard[pytest.Item]:
    return isinstance(node, TestCaseFunction)


def parametrize_unittest(item: pytest.Item, name: str, value: object, label: str) -> pytest.Item:
    """A copy of a unittest method's item, with the parameter `name` and the id `label`."""
    callspec = _CallSpec(
        params={name: value}, indices={name: 0}, _arg2scope={name: Scope.Function}, _idlist=[label]
    )
    return _UnittestVariant.from_parent(
        item.parent, name=f"{item.name}[{label}]", originalname=item.name, callspec=callspec
    )


def unittest_failure(item: pytest.Item) -> BaseException | None:
    """unittest hands its failures to the item instead of raising them."""
    caught = getattr(item, "_excinfo", None)
    return caught[0].value if caught else None


def own_marks(function_or_class: object) -> list[pytest.Mark]:
    return get_unpacked_marks(function_or_class)


def fixture_module(item: pytest.Item, name: str) -> str | None:
    """The module that defines the fixture `name`, if `item` uses one of that name."""
    info = getattr(item, "_fixtureinfo", None)
    definitions = info.name2fixturedefs.get(name) if info else None
    return definitions[-1].func.__module__ if definitions else None


def is_parameter(fixture: pytest.FixtureDef[Any]) -> bool:
    """pytest makes a fixture of each parameter."""
    return fixture.func.__module__ == python.__name__


def awaits_teardown(fixture: pytest.FixtureDef[Any]) -> bool:
    """Whether it is set up, and may run the project's code as it ends."""
    has_teardown = inspect.isgeneratorfunction(fixture.func) or "request" in fixture.argnames
    is_pytests = fixture.argname in ("pytestconfig", "tmp_path_factory", "tmpdir_factory", "cache")
    return fixture.cached_result is not None and has_teardown and not is_pytests


def tear_down_fixtures(session: pytest.Session, *, keeping_for: pytest.Item | None) -> None:
    session._setupstate.teardown_exact(keeping_for)


def after_own_fixtures(item: pytest.Item, callback: Callable[[], None]) -> None:
    """Call back once the item's own fixtures have ended, and before wider ones do."""
    if entry := item.session._setupstate.stack.get(item):
        entry[0].insert(0, callback)


# The terminal reporter.


def redirect_terminal(terminal: pytest.TerminalReporter, file: TextIO) -> None:
    terminal._tw._file = file


def set_collected_count(terminal: pytest.TerminalReporter, count: int) -> None:
    terminal._numcollected = count
