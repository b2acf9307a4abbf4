"""Making `torch.distributed.init_process_group()` work in a test, without importing torch.

Ranks get torchrun's variables when torch is imported; other suites might take them for a sign of
torchrun. Those alone would serve one `init_process_group`: a second finds the first one's keys in
the store, or its server still closing. So each gets a store of its own, by way of torch's private
table of rendezvous handlers.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl, urlparse

from _hvdbase.launchers import Launcher
from hvdtest._integrations.imports import after_import
from hvdtest._shared.rank_identity import Identity

_MODULE = "torch.distributed.rendezvous"
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def choose_master(host: str) -> tuple[str, int]:
    with socket.create_server((host, 0)) as probe:
        return host, probe.getsockname()[1]


def variables(identity: Identity, master: tuple[str, int]) -> dict[str, str]:
    """What torchrun would have set."""
    if identity.size == 1:
        return {}
    if identity.launcher is Launcher.TORCHRUN:
        return {name: os.environ[name] for name in _TORCHRUN if name in os.environ}
    ranks = {"RANK": str(identity.rank), "WORLD_SIZE": str(identity.size)}
    launcher = identity.launcher
    sources = {"RANK": launcher.local_rank_variable, "WORLD_SIZE": launcher.local_size_variable}
    for name, source in sources.items():
        if local := ranks[name] if identity.one_host else os.getenv(source):
            ranks[f"LOCAL_{name}"] = local
    for name in ranks:  # The shell's values would be the same on all ranks.
        os.environ.pop(name, None)
    defaults = {"MASTER_ADDR": master[0], "MASTER_PORT": str(master[1])}
    return ranks | {name: os.environ.get(name, value) for name, value in defaults.items()}


class Stores:
    """The ranks' n-th rendezvous share a store: a file in `folder`, or keys on the master."""

    def __init__(self, exported: Mapping[str, str], folder: Path | None = None) -> None:
        self._exported = exported
        self._rank_and_size = (int(exported.get("RANK", 0)), int(exported.get("WORLD_SIZE", 1)))
        self._folder = folder
        self._master = _master(exported or os.environ)
        self._pid = os.getpid()
        self._generation = self._count = 0
        self._server: Any = None  # Kept, so that it serves every later rendezvous.
        self._undo = contextlib.ExitStack()

    def reset_shared_state(self) -> None:
        """For all ranks at once, after a test that only some may have had a rendezvous in."""
        self._generation, self._count = self._generation + 1, 0

    def install(self) -> None:
        self._undo.callback(after_import(_MODULE, self._patch))

    def uninstall(self) -> None:
        self._undo.close()

    def _patch(self, module: ModuleType) -> None:
        for name, value in self._exported.items():
            os.environ.setdefault(name, value)
        handlers = module._rendezvous_handlers
        original = handlers["env"]
        handlers["env"] = lambda url, **options: self._rendezvous(original, url, options)
        self._undo.callback(handlers.update, env=original)

    def _rendezvous(
        self, original: Callable[..., Iterator[Any]], url: str, options: dict[str, Any]
    ) -> Iterator[Any]:
        distributed = sys.modules["torch.distributed"]
        query = dict(parse_qsl(urlparse(url).query))
        rank = int(query.get("rank") or os.environ.get("RANK") or self._rank_and_size[0])
        size = int(
            query.get("world_size") or os.environ.get("WORLD_SIZE") or self._rank_and_size[1]
        )
        chosen_by_test = (
            _master(os.environ) not in (self._master, (None, None)) or os.getpid() != self._pid
        )
        if size == 1 and not chosen_by_test:
            yield distributed.HashStore(), rank, size
            return
        if chosen_by_test or (rank, size) != self._rank_and_size:
            yield from original(url, **options)
            return
        self._count += 1
        name = f"store-{self._generation}-{self._count}"
        if self._folder is not None:
            store = distributed.FileStore(str(self._folder / name), size)
        else:
            self._server = self._server or next(original(url, **options))[0]
            store = distributed.PrefixStore(name, self._server)
        yield store, rank, size


def _master(env: Mapping[str, str]) -> tuple[str | None, str | None]:
    return env.get("MASTER_ADDR"), env.get("MASTER_PORT")
