"""The ops that hvdlib adds to TensorFlow. Saved graphs hold their names and attributes.

Attributes that several ops have:

    key            What the ranks' nodes are matched by. If empty, the node's name when it runs.
    per_iteration  The key also holds the iteration of any loop around the node.
    site           The line of the program that made the node, for error messages.
    ranks          The process set; empty for the global one.
    reduce_op      Average, Sum, Adasum, Min, Max or Product: 0 to 5.
    prescale, postscale    `repr` of a float, because a float attribute has only 32 bits.
    skip_alone     Outside the set, or as its only member, the inputs pass through unscaled.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from hvdlib._native import Kind

ALLREDUCE = "HvdlibAllreduce"
ALLGATHER = "HvdlibAllgather"
BROADCAST = "HvdlibBroadcast"
ALLTOALL = "HvdlibAlltoall"
REDUCESCATTER = "HvdlibReducescatter"
JOIN = "HvdlibJoin"
QUERY = "HvdlibQuery"


class Query(enum.StrEnum):
    """The values of QUERY's `what`."""

    SIZE = "size"
    RANK = "rank"
    LOCAL_SIZE = "local_size"
    LOCAL_RANK = "local_rank"
    INCLUDED = "included"
    INDEX = "index"  # this rank's within the set
    PEERS = "peers"  # the set's size for a member, and 1 for any other rank


DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


class Op(NamedTuple):
    kind: Kind | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[str, ...]


_MATCHED = ("key: string", "per_iteration: bool", "site: string", "ranks: list(int)")
_GROUP = ("T: list(type) >= 1", *_MATCHED)
_REDUCTION = (*_GROUP, "reduce_op: int", "prescale: string", "postscale: string")

OPS = {
    ALLREDUCE: Op(
        Kind.ALLREDUCE, ("tensors: T",), ("outputs: T",), (*_REDUCTION, "skip_alone: bool")
    ),
    REDUCESCATTER: Op(Kind.REDUCESCATTER, ("tensors: T",), ("outputs: T",), _REDUCTION),
    # `rows` is flat: for each tensor, the rows that each member gave. A 0-d tensor is one row.
    ALLGATHER: Op(
        Kind.ALLGATHER,
        ("tensors: T",),
        ("outputs: T", "rows: int64"),
        (*_GROUP, "skip_alone: bool"),
    ),
    BROADCAST: Op(Kind.BROADCAST, ("tensors: T",), ("outputs: T",), (*_GROUP, "root_rank: int")),
    # With `even`, `splits` is ignored and all rows are sent.
    ALLTOALL: Op(
        Kind.ALLTOALL,
        ("tensor: T", "splits: int32"),
        ("output: T", "received: int32"),
        ("T: type", *_MATCHED, "even: bool"),
    ),
    JOIN: Op(Kind.JOIN, (), ("last: int32",), ("site: string",)),
    # About the set of `ranks` or, if that is empty, of `process_set_id`.
    QUERY: Op(
        None,
        (),
        ("answer: int32",),
        (
            "what: {" + ", ".join(repr(what.value) for what in Query) + "}",
            "process_set_id: int",
            "ranks: list(int)",
        ),
    ),
}
