"""What hvdtest knows about pytest-timeout, pytest-rerunfailures, shuffling plugins and `--lf`."""

from __future__ import annotations

import contextlib
import pickle
import signal
import sys
import unittest
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import pytest

from hvdtest._errors import COPIED
from hvdtest._shared.clock import monotonic
from hvdtest._shared.messages import PeerError, Timer

# Options that a plugin fills with a random value, on which the ranks must agree.
_SEEDS = ("randomly_seed", "random_order_seed")
# How long pytest-timeout's signal has to take effect. It has none on a rank that is inside MPI.
_SIGNAL_TIMEOUT = 1.0


def seeds(config: pytest.Config) -> dict[str, Any]:
    return {name: getattr(config.option, name) for name in _SEEDS if hasattr(config.option, name)}


def reruns(item: pytest.Item) -> int:
    plugin = sys.modules.get("pytest_rerunfailures")
    if plugin is None or not item.config.pluginmanager.is_registered(plugin):
        return 0
    return int(plugin.get_reruns_count(item) or 0)


def describe_failure(error: BaseException | None, rank: int) -> PeerError | None:
    """What pytest-rerunfailures looks at to decide on another attempt, if `error` is a failure."""
    is_failure = isinstance(error, Exception | pytest.fail.Exception)
    ends_otherwise = unittest.SkipTest | pytest.xfail.Exception | pytest.exit.Exception
    if not is_failure or isinstance(error, ends_otherwise):
        return None
    pickled = None
    with contextlib.suppress(pickle.PicklingError, AttributeError):
        pickled = pickle.dumps(type(error))
    return PeerError(rank, type(error).__name__, str(error), pickled)


def copy_failure(error: PeerError) -> BaseException:
    """An exception that passes the same filters as the one that a peer raised."""
    members = {COPIED: True, "__init__": lambda _: None, "__str__": lambda _: error.text}
    try:
        copy = type(error.name, (pickle.loads(error.pickled_class or b""),), members)()
    except Exception:  # The class is local, final or needs arguments.
        copy = type(error.name, (Exception,), members)()
    return cast(BaseException, copy)


class RankTimer:
    """Tells the controller of pytest-timeout's limit, for ranks that its signal cannot reach."""

    def __init__(self, send: Callable[[Timer], None]) -> None:
        self._send = send
        self._limit = 0.0
        self._deadline: float | None = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        # The thread method would end the process, and print its stacks where nobody sees them.
        by_signal = settings.method == "signal"
        self._limit = settings.timeout
        self._start(settings.timeout + _SIGNAL_TIMEOUT * by_signal)
        return None if by_signal else True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._deadline is not None:
            self._deadline = None
            self._send(Timer(self._limit, None))

    def _start(self, seconds: float) -> None:
        self._deadline = monotonic() + seconds
        self._send(Timer(self._limit, seconds))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a wait that is hvdtest's doing, and not the test's."""
        if self._deadline is None:
            yield
            return
        left = self._deadline - monotonic()
        alarm = signal.setitimer(signal.ITIMER_REAL, 0)
        self.pytest_timeout_cancel_timer()
        yield
        self._start(left)
        signal.setitimer(signal.ITIMER_REAL, *alarm)


def _cache_key(rank: int, size: int) -> str:
    return f"hvdtest/ids/{size}-{rank}"


def remember_ids(config: pytest.Config, ids: Mapping[int, Mapping[str, str]]) -> None:
    """For `--lf` and `--ff`: ids may differ by rank, and pytest remembers only the one reported.

    In the controller. `ids` has, for each rank, its own id for each one that is reported.
    """
    if (cache := getattr(config, "cache", None)) is None:
        return
    for rank, own in ids.items():
        known = cache.get(key := _cache_key(rank, len(ids)), {})
        differing = {shown: name for shown, name in {**known, **own}.items() if shown != name}
        if differing != known:
            cache.set(key, differing)


def translate_last_failed(config: pytest.Config, rank: int, size: int) -> None:
    """On a rank, before it collects."""
    if plugin := config.pluginmanager.get_plugin("lfplugin"):
        own = config.cache.get(_cache_key(rank, size), {})
        plugin.lastfailed = {
            _like(nodeid, own.get(str(nodeid))): failed
            for nodeid, failed in plugin.lastfailed.items()
        }


def _like(nodeid: object, text: str | None) -> object:
    """pytest 9.2 has a class for ids."""
    return nodeid if text is None else getattr(nodeid, "parse", str)(text)
