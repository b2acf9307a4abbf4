"""Finding the rendezvous, and serving it where the launcher does not."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

from _hvdbase.launchers import Launcher
from hvdlib._bootstrap.identity import Identity
from hvdlib._errors import PeerLostError
from hvdlib._net import addresses
from hvdlib._net.rendezvous import Rendezvous
from hvdlib._net.server import Server
from hvdlib._settings import Settings

Locate = Callable[[], tuple[str, str] | None]

# Below the ports that Linux hands out by itself.
_SLURM_PORTS = range(20000, 32000)


def find_rendezvous(own: Identity, members: Sequence[int], settings: Settings) -> Locate | None:
    """None if the ranks are on one host, and have a secret from which to derive their addresses."""
    if len(members) == 1:
        return None
    if own.launcher is Launcher.TORCHRUN:
        return _under_torchrun(own, tuple(members), settings)
    address = own.address or os.environ.get("HVDLIB_ADDRESS", "").strip()
    if own.launcher is Launcher.SRUN:
        if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
            return None
        address = address or _slurm_address(own.secret)
        if own.rank == 0:
            _serve_slurm(address, own.secret, own.size)
    if not address:
        return None
    addresses.parse_address(address)
    return lambda: (address, own.secret)


def _serve(listen_address: addresses.ListenAddress, secret: str, size: int, port: int = 0) -> str:
    """Until this process ends."""
    server = Server(listen_address, secret, Rendezvous().serve, size, port)
    server.start()
    return server.address


def first_node(nodes: str) -> str:
    """Of a list in Slurm's notation, such as `rack[1-2]-gpu[07,09-12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0].strip()


def _slurm_address(secret: str) -> str:
    if not (node := first_node(os.environ.get("SLURM_STEP_NODELIST", ""))):
        raise ValueError("SLURM_STEP_NODELIST is not set; set HVDLIB_ADDRESS to rank 0's HOST:PORT")
    number = int.from_bytes(hashlib.sha256(ascii(("port", secret)).encode()).digest(), "big")
    return f"{node}:{_SLURM_PORTS[number % len(_SLURM_PORTS)]}"


@cache
def _serve_slurm(address: str, secret: str, size: int) -> None:
    host, port = addresses.parse_address(address)
    try:
        # Whichever interface was chosen, the others come by this name.
        _serve(addresses.facing(host, ""), secret, size, port)
    except OSError as error:
        raise ValueError(
            f"rank 0 cannot serve the rendezvous at {address} ({error}); "
            "set HVDLIB_ADDRESS to its host and a free port"
        ) from None


@cache
def _torch_store(rank: int, seconds: float) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        return TCPStore(
            host,
            port,
            is_master=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=seconds or 1e6),
            wait_for_workers=False,
            multi_tenant=True,  # The program's own init_process_group may serve it too.
        )
    except RuntimeError as error:
        message = f"init failed: cannot reach torchrun's store at {host}:{port} ({error})"
        raise PeerLostError(message, []) from None


@cache
def _serve_torchrun(own: Identity, members: tuple[int, ...], interfaces: str) -> str:
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(own.size)
    listen_address = (
        addresses.LOOPBACK if one_node else addresses.facing(os.environ["MASTER_ADDR"], interfaces)
    )
    nonce = secrets.token_hex(32)
    return json.dumps([_serve(listen_address, own.secret + nonce, len(members)), nonce])


def _under_torchrun(own: Identity, members: tuple[int, ...], settings: Settings) -> Locate:
    """The first member serves, and leaves the address and a random secret in torchrun's store.

    The user's HVDLIB_SECRET, if there is one, is a part of the secret that the store never sees.
    """
    store = _torch_store(own.rank, settings.start_timeout)
    key = "hvdlib/" + hashlib.sha256(ascii(members).encode()).hexdigest()
    if own.rank == members[0]:
        store.set(key, _serve_torchrun(own, members, settings.network_interfaces))

    def locate() -> tuple[str, str] | None:
        # After a restart this is the dead workers' entry at first, whose address refuses calls.
        if not store.check([key]):
            return None
        address, nonce = json.loads(store.get(key))
        return address, own.secret + nonce

    return locate
