"""Resolves `horovod` and its submodules."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

# The release whose interface hvdlib has. Programs compare against it to learn what they may use.
HOROVOD_VERSION = "0.28.1"
_STAND_IN_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")

# These, and their public submodules, are hvdlib's modules of the same name where it has them.
_FRAMEWORKS = ("torch", "tensorflow", "keras")

_LAUNCH = "hvdlib.compat._launch"
_HELPERS = "hvdlib.compat._launch_helpers"

# The modules that hvdlib has no twin of: where their names come from. None takes all public ones.
_ASSEMBLED: dict[str, dict[str, Sequence[str] | None]] = {
    "horovod": {"hvdlib": ["run"]},
    "horovod.common": {},
    "horovod.common.elastic": {"hvdlib.elastic": None},
    "horovod.common.exceptions": {
        "hvdlib": ["HorovodInternalError"],
        "hvdlib.compat._common": ["HorovodVersionMismatchError"],
        "hvdlib.elastic": ["HostsUpdatedInterrupt"],
    },
    "horovod.common.process_sets": {
        "hvdlib": ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
    },
    "horovod.common.util": {"hvdlib.compat._common": None},
    "horovod.ray": {"hvdlib.ray": None},
    "horovod.runner": {"hvdlib": ["run"], _LAUNCH: ["_HorovodArgs"]},
    "horovod.runner.common": {},
    "horovod.runner.common.util": {},
    "horovod.runner.common.util.codec": {_HELPERS: ["dumps_base64", "loads_base64"]},
    "horovod.runner.common.util.env": {_HELPERS: ["get_env_rank_and_size"]},
    "horovod.runner.common.util.host_hash": {_HELPERS: ["host_hash"]},
    "horovod.runner.common.util.hosts": {"hvdlib.compat._hosts": None},
    "horovod.runner.common.util.secret": {
        _HELPERS: [
            *("DIGEST_LENGTH", "SECRET_LENGTH", "check_digest", "compute_digest", "make_secret_key")
        ]
    },
    "horovod.runner.common.util.timeout": {_HELPERS: ["Timeout", "TimeoutException"]},
    "horovod.runner.launch": {_LAUNCH: ["_run", "parse_args", "run_commandline"]},
}
_PACKAGES = {name.rpartition(".")[0] for name in _ASSEMBLED}


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "horovod":
            return None
        if fullname not in _ASSEMBLED and not _has_twin(fullname):
            if _is_probe():
                return None
            # Without a `name`, since `from horovod import x` would replace the message.
            raise ModuleNotFoundError(_unsupported(fullname))
        return ModuleSpec(fullname, self, is_package=fullname in _PACKAGES)

    def get_code(self, fullname: str) -> CodeType | None:
        """For `python -m horovod.runner.launch`."""
        source = f"from {_LAUNCH} import run_commandline; run_commandline()"
        return compile(source, fullname, "exec") if fullname == "horovod.runner.launch" else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in _ASSEMBLED:
            sys.modules[name] = importlib.import_module(_twin(name))
            return
        if name == "horovod":
            vars(module)["__version__"] = HOROVOD_VERSION
        vars(module)["__getattr__"] = functools.partial(_submodule, name)
        for origin, wanted in _ASSEMBLED[name].items():
            source = importlib.import_module(origin)
            vars(module).update({key: getattr(source, key) for key in wanted or source.__all__})


def _submodule(package: str, attribute: str) -> ModuleType:
    """Horovod imports these by itself, so programs use them without an import of their own."""
    name = f"{package}.{attribute}"
    if name not in _ASSEMBLED or name == "horovod.ray":
        raise AttributeError(_unsupported(name))
    return importlib.import_module(name)


def _unsupported(name: str) -> str:
    return f"{name} is not supported by hvdlib, which serves `import horovod` here"


def _is_probe() -> bool:
    """Whether the program asks if a module exists, and so wants None in place of an error."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
    return any(frame.f_code is importlib.util.find_spec.__code__ for frame, _ in callers)


def _twin(name: str) -> str:
    return "hvdlib" + name.removeprefix("horovod")


def _has_twin(name: str) -> bool:
    if name.split(".")[1] not in _FRAMEWORKS or "._" in name:
        return False
    return importlib.util.find_spec(_twin(name)) is not None


_finder = _Finder()


def is_installed() -> bool:
    return _finder in sys.meta_path


def become_horovod(name: str) -> None:
    """For a `horovod` that Python found on its path, while it is being imported."""
    module = sys.modules[name]
    vars(module).update(__loader__=_finder, __path__=[])
    _add_finder()
    _finder.exec_module(module)


def _add_finder() -> None:
    if not is_installed():
        sys.meta_path.insert(0, _finder)


def install() -> None:
    """Makes `import horovod.torch` and its like give hvdlib, even where Horovod is installed.

    It also holds in child processes, for whose sake it adds a folder to `sys.path` and
    `PYTHONPATH`. Calling it again does nothing.
    """
    loaded = sys.modules.get("horovod")
    if loaded is not None and getattr(loaded, "__loader__", None) is not _finder:
        raise RuntimeError("call hvdlib.compat.install() before horovod is first imported")
    _add_finder()
    # multiprocessing gives its children this process's sys.path in place of their own.
    if _STAND_IN_FOLDER not in sys.path:
        sys.path.insert(1, _STAND_IN_FOLDER)
    inherited = os.environ.get("PYTHONPATH", "")
    if _STAND_IN_FOLDER not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = _STAND_IN_FOLDER + (inherited and os.pathsep + inherited)
