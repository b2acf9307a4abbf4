"""Every environment variable that tunes the library, parsed once for each `init`."""

# `_setting` returns a `field`.
# ruff: noqa: RUF009

from __future__ import annotations

import difflib
import math
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from enum import StrEnum, auto
from typing import Any, TypeVar

from _hvdbase.launchers import HVDLIB_IDENTITY
from _hvdbase.units import parse_seconds, parse_size
from hvdlib import _native

T = TypeVar("T")
Text = TypeVar("Text", bound=str)

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Backend(StrEnum):
    AUTO = auto()
    SHM = auto()
    TCP = auto()
    MPI = auto()
    NCCL = auto()


class CheckMode(StrEnum):
    """What the lines of unnamed calls must have in common."""

    DEFAULT = auto()
    STRICT = auto()
    LENIENT = auto()


class ReplicaCheckMode(StrEnum):
    ERROR = auto()
    WARN = auto()
    OFF = auto()


def _one_of(*choices: Text) -> Callable[[str], Text]:
    def parse(text: str) -> Text:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return next(choice for choice in choices if choice == text.lower())

    return parse


def _switch(text: str) -> bool:
    return _one_of(*_ON, *_OFF)(text) in _ON


def _replica_check(text: str) -> ReplicaCheckMode:
    synonyms = {"warning": "warn", **dict.fromkeys(_ON, "error"), **dict.fromkeys(_OFF, "off")}
    return ReplicaCheckMode(_one_of(*ReplicaCheckMode)(synonyms.get(text.lower(), text)))


def _timeline_path(text: str) -> str:
    if text.lower() in _ON:
        raise ValueError("the path of a file, such as timeline.json")
    # Horovod needs "dynamic" to allow start_timeline, which hvdlib always allows.
    return "" if text.lower() in (*_OFF, "dynamic") else text


def _byte_count(text: str) -> int:
    with suppress(ValueError):
        if (count := parse_size(text)) < 2**62:
            return int(count)
    raise ValueError("a size in bytes, such as 0, 65536, 64k or 16MiB")


def _capacity(text: str) -> int:
    if not re.fullmatch(r"\d{1,5}", text) or int(text) > 16384:
        raise ValueError("a whole number from 0 to 16384")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if (seconds := parse_seconds(text)) == math.inf:
            return 0.0
        if seconds <= 1e9:
            return seconds
    raise ValueError("a time, such as 30, 0.5, 90s, 10m or 2h, or 0 for no limit")


def _setting(
    default: T, parse: Callable[[str], T], *, shared: bool = False, horovod: bool = False
) -> T:
    """`shared`: all ranks must agree. `horovod`: the HOROVOD_ spelling is honoured too."""
    return field(default=default, metadata={"parse": parse, "shared": shared, "horovod": horovod})


@dataclass(frozen=True)
class Settings:
    """Each field is set by its name in upper case, after `HVDLIB_`."""

    backend: Backend = _setting(Backend.AUTO, _one_of(*Backend), shared=True)
    check: CheckMode = _setting(CheckMode.DEFAULT, _one_of(*CheckMode), shared=True)
    replica_check: ReplicaCheckMode = _setting(ReplicaCheckMode.ERROR, _replica_check, shared=True)
    simd: str = _setting("auto", _one_of("auto", *_native.simd_levels()), shared=True)
    fusion_threshold: int = _setting(64 << 20, _byte_count, shared=True, horovod=True)
    cache_capacity: int = _setting(16384, _capacity, shared=True, horovod=True)
    pull_threshold: int = _setting(0, _byte_count, shared=True)
    timeline: str = _setting("", _timeline_path, shared=True, horovod=True)
    nccl_library: str = _setting("", str)
    host_id: str = _setting("", str)
    network_interfaces: str = _setting("", str)
    allow_gpu_sharing: bool = _setting(False, _switch)
    start_timeout: float = _setting(120.0, _seconds, horovod=True)
    elastic_timeout: float = _setting(600.0, _seconds, horovod=True)
    link_timeout_seconds: float = _setting(30.0, _seconds)
    stall_check_disable: bool = _setting(False, _switch, horovod=True)
    stall_check_time_seconds: float = _setting(10.0, _seconds, horovod=True)
    stall_shutdown_time_seconds: float = _setting(0.0, _seconds, horovod=True)
    deadlock_time_seconds: float = _setting(60.0, _seconds)

    @property
    def simd_level(self) -> str:
        return _native.simd_levels()[0] if self.simd == "auto" else self.simd

    @property
    def stall_seconds(self) -> tuple[float, float, float]:
        if self.stall_check_disable:
            return (0, 0, 0)
        return (
            self.stall_check_time_seconds,
            self.deadlock_time_seconds,
            self.stall_shutdown_time_seconds,
        )

    def by_variable(self, *, only_shared: bool = False) -> dict[str, Any]:
        return {
            f"HVDLIB_{spec.name.upper()}": getattr(self, spec.name)
            for spec in fields(self)
            if spec.metadata["shared"] or not only_shared
        }


def read_settings(environ: Mapping[str, str]) -> Settings:
    _warn_of_unknown(environ)
    values = {}
    for spec in fields(Settings):
        for prefix in ("HVDLIB_", "HOROVOD_") if spec.metadata["horovod"] else ("HVDLIB_",):
            variable = prefix + spec.name.upper()
            if not (text := _unquoted(environ.get(variable, ""))):
                continue
            try:
                values[spec.name] = spec.metadata["parse"](text)
            except ValueError as expected:
                raise ValueError(f"{variable}={text!r} is not valid; use {expected}") from None
            break
    return Settings(**values)


def _unquoted(text: str) -> str:
    """Docker's files of variables pass on quotes that a shell would remove."""
    match = re.fullmatch(r"""(["'])(.*)\1""", text.strip())
    return (match[2] if match else text).strip()


def _warn_of_unknown(environ: Mapping[str, str]) -> None:
    known = [*Settings().by_variable(), *HVDLIB_IDENTITY]
    for variable in environ:
        if variable.upper().startswith("HVDLIB_") and variable not in known:
            close = difflib.get_close_matches(variable.upper(), known, n=3, cutoff=0.8)
            close.sort(key=lambda name: not name.startswith(variable.upper()))
            hint = f"; did you mean {close[0]}?" if close else ""
            warnings.warn(f"{variable} is not a setting of hvdlib{hint}", stacklevel=1)
