"""Making the call that a peer waits for, so that its group can be used again."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.torch import internals
from hvdtest._checker.torch.arguments import blank
from hvdtest._shared import calls as c


def start(pg: Any, comm: Communicator, call: c.Call, caller: int) -> Any:
    """Return its work, or `None` if it cannot be made."""
    with contextlib.suppress(RuntimeError, ValueError):
        if call.kind == c.SEND:
            return pg.recv([blank(call.sent, 0)], caller, call.tag)
        if call.kind == c.RECEIVE:
            return pg.send([blank(call.received, 0)], caller, call.tag)
        return _join(pg, comm, call)
    return None


def _join(pg: Any, comm: Communicator, call: c.Call) -> Any:
    tensor = blank(call.sent or call.received, comm.rank)
    parts = [tensor.clone() for _ in comm.members]
    at_root = [parts] if call.peer == comm.rank else []
    match call.operation.removesuffix(c.VARYING):
        case "barrier":
            return pg.barrier(_options("Barrier", call))
        case "allreduce":
            return pg.allreduce([tensor], _options("Allreduce", call))
        case "reduce":
            return pg.reduce([tensor], _options("Reduce", call))
        case "broadcast":
            return pg.broadcast([tensor], _options("Broadcast", call))
        case "allgather":
            return pg.allgather([parts], [tensor], _options("Allgather", call))
        case "gather":
            return pg.gather(at_root, [tensor], _options("Gather", call))
        case "scatter":
            return pg.scatter([tensor], at_root, _options("Scatter", call))
        # Gloo runs the forms with lists differently from those with single tensors.
        case "reduce_scatter" if call.name == "reduce_scatter":
            return pg.reduce_scatter([tensor], [parts], _options("ReduceScatter", call))
        case "reduce_scatter":
            single = internals.reduce_scatter_single(pg)
            return single(tensor, torch.cat(parts), _options("ReduceScatter", call))
        case "alltoall" if call.name in ("all_to_all", "alltoall"):
            outputs = [part.clone() for part in parts]
            return pg.alltoall(outputs, parts, _options("AllToAll", call))
        case "alltoall":
            source, target = torch.cat(parts), torch.cat(parts)
            return pg.alltoall_base(target, source, [], [], _options("AllToAll", call))
    return None


def _options(name: str, call: c.Call) -> Any:
    options = internals.options(name)
    if call.peer != c.ANY:
        options.rootRank = call.peer
    if call.op is not None:
        options.reduceOp = getattr(dist.ReduceOp, call.op)
    return options
