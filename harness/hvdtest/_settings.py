"""Command-line and ini settings, parsed once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import pytest

from hvdtest._world import Seat

_T = TypeVar("_T")

# name: (metavar, default, help). Each is both an option and an ini key.
_SETTINGS = {
    "ranks": ("N[,N...]", "", "run tests that give no size on N ranks"),
    "ranks_timeout": ("SECONDS", "120", "fail a test that runs longer; 0 for no limit"),
    "ranks_grace": ("SECONDS", "3", "how long ranks may stay blocked after a peer has failed"),
    "ranks_launcher": ("COMMAND", "auto", "what starts ranks: auto, none or an mpirun command"),
    "ranks_lanes": ("N", "1", "under a launcher, run N tests that need other ranks at a time"),
    "ranks_seeds": ("N", "", "run each multi-rank test under N perturbed schedules"),
    "ranks_seed": ("SEED", "", "run each multi-rank test under this one perturbed schedule"),
}


@dataclass(frozen=True)
class Settings:
    sizes: tuple[int, ...]
    timeout: float
    grace: float
    launcher: str
    lanes: int
    seeds: int | None
    seed: int | None


SETTINGS = pytest.StashKey[Settings]()
# Present in a worker only.
SEAT = pytest.StashKey[Seat]()
# The size of the job that the user launched, in every process that takes part in such a run.
LAUNCHED_SIZE = pytest.StashKey[int]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("hvdtest", "tests on several ranks")
    for name, (metavar, default, text) in _SETTINGS.items():
        described = f"{text} (default: {default})" if default else text
        group.addoption(_flag(name), dest=name, metavar=metavar, help=described)
        parser.addini(name, described, default=default)


def read_settings(config: pytest.Config) -> Settings:
    def read(name: str, parse: Callable[[str], _T], expected: str) -> _T | None:
        option = config.getoption(name)
        text = str(config.getini(name) if option is None else option) or _SETTINGS[name][1]
        try:
            return parse(text) if text else None
        except ValueError:
            source = f"the ini setting {name}" if option is None else _flag(name)
            raise pytest.UsageError(f"{source} is {text!r}, not {expected}") from None

    sizes = read("ranks", _sizes, "a list of positive integers such as 4 or 2,3")
    if not sizes and LAUNCHED_SIZE in config.stash:
        sizes = (config.stash[LAUNCHED_SIZE],)
    return Settings(
        sizes=sizes or (),
        timeout=read("ranks_timeout", _seconds, "a number of seconds") or math.inf,
        grace=read("ranks_grace", _seconds, "a number of seconds") or math.inf,
        launcher=read("ranks_launcher", str.strip, "a command") or "auto",
        lanes=read("ranks_lanes", lambda text: _integer(text, 1), "a positive integer") or 1,
        seeds=read("ranks_seeds", lambda text: _integer(text, 1), "a positive integer"),
        seed=read("ranks_seed", lambda text: _integer(text, 0), "an integer from 0 up"),
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _integer(text: str, least: int) -> int:
    if (value := int(text)) < least:
        raise ValueError(text)
    return value


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(_integer(part, 1) for part in text.split(",")))


def _seconds(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise ValueError(text)
    return value
