"""`horovod.runner.launch`: the horovodrun command, and the same from Python."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from hvdlib._launcher import cli
from hvdlib._launcher.config.flags import SETTINGS, make_parser, parse_command_line
from hvdlib._launcher.function.caller import run_command, run_function
from hvdlib.compat._finder import HOROVOD_VERSION

# Horovod names its options after their flags, but for these.
_FLAGS = {
    "np": "--num-proc",
    "min_num_proc": "--min-np",
    "max_num_proc": "--max-np",
    "slots": "--slots-per-host",
    "cooldown_range": "--blacklist-cooldown-range",
    "nic": "--network-interface",
    "nics": "--network-interfaces",
    "use_gloo": "--gloo",
    "use_mpi": "--mpi",
    "use_jsrun": "--jsrun",
    "tcp_flag": "--tcp",
}
_SYNONYMS = {"np": "num_proc", "min_np": "min_num_proc", "max_np": "max_num_proc"}


class _HorovodArgs(argparse.Namespace):
    """horovodrun's options, with either a `command` or a `run_func`. Those not set are None."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"num_proc": 1} | options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).get(_SYNONYMS.get(name, name))


def _parser() -> argparse.ArgumentParser:
    return make_parser(name="horovodrun", release=HOROVOD_VERSION)


def run_commandline() -> None:
    """Exits with the job's status if it failed, and otherwise returns."""
    if status := cli.main(parser=_parser()):
        sys.exit(status)


def parse_args() -> _HorovodArgs:
    """Reads `sys.argv`. Flags that have no effect in hvdlib are left out."""
    options = vars(parse_command_line(_parser(), None))
    del options["ignored"]
    for flag, (setting, _, _) in SETTINGS.items():
        options[_option(flag)] = _as_number(options.pop(setting))
    for flag in ("--min-np", "--max-np", "--slots-per-host", "--blacklist-cooldown-range"):
        options[_option(flag)] = options.pop(flag[2:].replace("-", "_"))
    if controller := options.pop("controller"):
        options[f"use_{controller}"] = True
    if interfaces := options.pop("interfaces"):
        options["nics"] = set(",".join(interfaces).split(","))
    options["no_stall_check"] = options.pop("stall_check") is False
    return _HorovodArgs(**options)


def _as_number(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def _option(flag: str) -> str:
    return next((name for name in _FLAGS if _FLAGS[name] == flag), flag[2:].replace("-", "_"))


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
        if value is None or value is False:
            continue
        if value is True or name == "verbose":  # Horovod's is a level.
            yield from [flag] * bool(value)
        elif name == "cooldown_range":
            yield from (flag, *map(str, value))
        elif isinstance(value, set | list | tuple):
            yield from [f"{flag}={','.join(value)}"] * bool(value)
        else:
            yield f"{flag}={value}"


def _run(args: _HorovodArgs) -> list[Any] | None:
    """Returns the results of a `run_func`. A failed job is a RuntimeError."""
    options = dict(vars(args))
    function, command, executable = (
        options.pop(name, None) for name in ("run_func", "command", "executable")
    )
    flags = list(_flags(options))
    if function is not None:
        return run_function((function, (), {}), flags, executable or sys.executable)
    run_command(command or [], flags)
    return None
