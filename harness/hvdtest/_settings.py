"""Command-line and ini settings, parsed once."""

from __future__ import annotations

import argparse
import copy
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import pytest

from _hvdbase.units import parse_seconds
from hvdtest import _pytest_internals as internals
from hvdtest._world import WorldBackend

_T = TypeVar("_T")

# name: (metavar, default, help). Each is both an option and an ini key.
_SETTINGS = {
    "ranks": ("N[,N...]", "", "run tests that give no size on N ranks"),
    "ranks_timeout": ("SECONDS", "120", "fail a test that runs longer; 0 for no limit"),
    "ranks_grace": ("SECONDS", "3", "how long ranks may stay blocked after a peer has failed"),
    "ranks_launcher": ("COMMAND", "auto", "what starts ranks: auto, none or an mpirun command"),
    "ranks_lanes": ("N", "1", "under a launcher, run N tests that need other ranks at a time"),
    "ranks_emulate": ("PLUGIN", "", "run a suite of pytest-mpi, mpi-pytest or pytest-isolate-mpi"),
    "ranks_check": ("on|off|strict", "on", "check the calls of mpi4py and torch.distributed"),
    "ranks_seeds": ("N", "", "run each multi-rank test under N perturbed schedules"),
    "ranks_seed": ("SEED", "", "run each multi-rank test under this one perturbed schedule"),
}


@dataclass(frozen=True)
class Settings:
    sizes: tuple[int, ...]
    timeout: float
    grace: float
    launcher: str
    parallel_tests: int
    check: str
    seeds: int | None
    seed: int | None
    has_timeout: bool  # The user has set it.
    foreign_marker: bool  # The project has a `ranks` marker of its own.


SETTINGS = pytest.StashKey[Settings]()
# Present in a worker only.
RANK_WORLD = pytest.StashKey[WorldBackend]()
# The size of the job that the user launched, in every process that takes part in such a run.
LAUNCHED_SIZE = pytest.StashKey[int]()
# The exit status that the ranks' sessions have chosen.
EXIT_STATUS = pytest.StashKey[int]()
# Names of plugins, whose presence tells what part this process plays.
RANK_COLLECTION = "hvdtest-rank-collection"
INSTALLER = "hvdtest-installer"


def add_options(parser: pytest.Parser) -> None:
    """All but `--ranks`, a name that a project may want for itself."""
    for name in _SETTINGS:
        if name != "ranks":
            _add_option(parser, name)
        if internals.ini_help(parser, name) is None:
            parser.addini(name, _help(name), default="")


def add_size_option(parser: pytest.Parser) -> None:
    """Call once the project has added its options."""
    if _size_option_owner(parser) is None:
        _add_option(parser, "ranks")


def _add_option(parser: pytest.Parser, name: str) -> None:
    group = parser.getgroup("hvdtest", "tests on several ranks")
    group.addoption(_flag(name), dest=_dest(name), metavar=_SETTINGS[name][0], help=_help(name))


def _help(name: str) -> str:
    _, default, text = _SETTINGS[name]
    return f"{text} (default: {default})" if default else text


def _dest(name: str) -> str:
    return f"hvdtest_{name}"


def _size_option_owner(parser: pytest.Parser) -> str | None:
    return internals.option_destination(parser, "--ranks")


def _owns_ini_key(parser: pytest.Parser, name: str) -> bool:
    return internals.ini_help(parser, name) == _help(name)


def has_own_sizes(parser: pytest.Parser, *, given: bool) -> bool:
    """Whether `--ranks`, if that is `given`, or else the ini key, is hvdtest's."""
    return _size_option_owner(parser) == _dest("ranks") if given else _owns_ini_key(parser, "ranks")


def peek_at_size_option(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> str | None:
    """Return the value of `--ranks`, which pytest has so far taken for a path."""
    if _size_option_owner(parser) is not None:
        return None
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--ranks", nargs="?")
    known, others = own.parse_known_args(args)
    value: str | None = known.ranks
    if value and not (config.invocation_params.dir / value).exists():
        parsed = parser.parse_known_args(others, copy.copy(config.option))
        config.known_args_namespace.file_or_dir = parsed.file_or_dir
    return value


def release_size_option(parser: pytest.Parser) -> None:
    """Once the command line is read, for conftest files that are loaded during collection."""
    if _size_option_owner(parser) == _dest("ranks"):
        internals.forget_option(parser, "--ranks")


def early(config: pytest.Config, name: str) -> str:
    """A setting's text, before conftest files are loaded."""
    return _text(config, config.known_args_namespace, name)


def is_configured(config: pytest.Config) -> bool:
    return any(early(config, name) for name in _SETTINGS)


def _text(config: pytest.Config, options: argparse.Namespace, name: str) -> str:
    if (option := getattr(options, _dest(name), None)) is not None:
        return str(option).strip()
    if not _owns_ini_key(internals.parser_of(config), name):
        return ""
    value = internals.ini_value(config, name)
    return ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()


def read_settings(config: pytest.Config) -> Settings:
    def read(name: str, parse: Callable[[str], _T], expected: str) -> _T | None:
        text = _text(config, config.option, name) or _SETTINGS[name][1]
        try:
            return parse(text) if text else None
        except ValueError:
            given = getattr(config.option, _dest(name), None) is not None
            source = _flag(name) if given else f"the ini setting {name}"
            raise pytest.UsageError(f"{source} is {text!r}, not {expected}") from None

    sizes = read("ranks", _sizes, "a list of positive integers such as 4 or 2,3")
    if not sizes and LAUNCHED_SIZE in config.stash:
        sizes = (config.stash[LAUNCHED_SIZE],)
    return Settings(
        sizes=sizes or (),
        timeout=read("ranks_timeout", parse_seconds, "a number of seconds") or math.inf,
        grace=read("ranks_grace", parse_seconds, "a number of seconds") or math.inf,
        launcher=read("ranks_launcher", str.strip, "a command") or "auto",
        parallel_tests=read("ranks_lanes", lambda text: _integer(text, 1), "a positive integer")
        or 1,
        check=read("ranks_check", _check, "on, off or strict") or "on",
        seeds=read("ranks_seeds", lambda text: _integer(text, 1), "a positive integer"),
        seed=read("ranks_seed", lambda text: _integer(text, 0), "an integer from 0 up"),
        has_timeout=bool(_text(config, config.option, "ranks_timeout")),
        foreign_marker=_has_foreign_marker(config),
    )


def _has_foreign_marker(config: pytest.Config) -> bool:
    """Registering it says little, since suites do so to run without hvdtest too."""
    if not any(re.match(r"ranks\b(?!\(\*sizes)", line) for line in config.getini("markers")):
        return False
    functions = [
        f
        for module in internals.conftest_modules(config.pluginmanager)
        for f in vars(module).values()
    ]
    is_read = any(inspect.isfunction(f) and "ranks" in f.__code__.co_consts for f in functions)
    return is_read or not has_own_sizes(internals.parser_of(config), given=True)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _integer(text: str, least: int) -> int:
    if (value := int(text)) < least:
        raise ValueError(text)
    return value


def _check(text: str) -> str:
    """TOML has its own words for the first two."""
    choice = {"true": "on", "false": "off"}.get(text.lower(), text.lower())
    if choice not in ("on", "off", "strict"):
        raise ValueError(text)
    return choice


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(_integer(part, 1) for part in text.split(",")))
