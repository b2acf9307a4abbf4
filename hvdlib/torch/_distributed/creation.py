"""Making a group, from what torch gives a backend."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from _hvdbase import torch_backend
from hvdlib._bootstrap.store import StoreExchange
from hvdlib._core.call_stacks import description
from hvdlib._core.warnings import add_library
from hvdlib._errors import PeerLostError, describe
from hvdlib.torch._distributed import c10d, errors, jobs
from hvdlib.torch._distributed.calls import Calls
from hvdlib.torch._distributed.group import Group
from hvdlib.torch._distributed.mixed import MixedGroup


def create_group(options: Any) -> Group:
    devices, others = c10d.other_backends()
    c10d.route_functional_calls(Group)
    ranks = list(options.global_ranks_in_group or range(options.group_size))
    rank, timeout = ranks[options.group_rank], options.timeout.total_seconds()
    deadline = jobs.GroupDeadline(timeout)
    exchange = StoreExchange(options.store, ranks, rank, deadline)
    try:
        shared, key = jobs.add_set(exchange, ranks, rank, _host_of(options.store), deadline)
    except PeerLostError as error:
        raise errors.PeerLostError(str(error), error.ranks) from None
    shared.has_default_group |= not options.global_ranks_in_group
    try:
        calls = Calls(shared, key, ranks, timeout)
        group = (
            MixedGroup(calls, options.store, devices, others)
            if others
            else Group(calls, options.store, devices)
        )
        # From here on no member needs the store, and each hears if another leaves the set.
        Group.barrier(group).wait()
        calls.native.calls = 0
    except BaseException as error:
        shared.leave_set(key, f"failed to make the process group with {describe(error)}")
        raise
    with suppress(RuntimeError):  # The rank that serves the store may have ended already.
        exchange.clean_up()
    return group


def _host_of(store: Any) -> str:
    while isinstance(store, c10d.native.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, c10d.native.TCPStore) else ""


def _is_no_proof_of_a_skip() -> bool:
    """Ranks may reach torch's own calls from different lines, as with Join. And a barrier that
    pairs with another mixes no data."""
    frames = list(c10d.frames())[1:]  # With its own, it would hold the callers' tensors in a cycle.
    own = [
        each.f_code.co_name for each in frames if each.f_globals.get("__name__") == Group.__module__
    ]
    return bool(own) and ("barrier" in own or any(map(c10d.is_machinery, frames)))


add_library(torch_backend.__file__)
description.exemptions.append(_is_no_proof_of_a_skip)
