"""The ops that hvdlib adds to TensorFlow, and what each computes in a job of one process.

Attributes that several ops have:

    key            What the ranks' nodes pair by. If empty, the node's name when it runs.
    per_iteration  The key also holds the iteration of any loop around the node.
    site           The line of the program that made the node, for error messages.
    ranks          The process set; empty for the global one.
    reduce_op      Average, Sum, Adasum, Min, Max or Product: 0 to 5.
    prescale, postscale    `repr` of a float, because a float attribute has only 32 bits.
    skip_alone     Outside the set, or as its only member, the inputs pass through unscaled.
"""

from __future__ import annotations

from typing import NamedTuple

from hvdlib._native import Kind

ALLREDUCE = "HvdlibAllreduce"
ALLGATHER = "HvdlibAllgather"
BROADCAST = "HvdlibBroadcast"
ALLTOALL = "HvdlibAlltoall"
REDUCESCATTER = "HvdlibReducescatter"
JOIN = "HvdlibJoin"
QUERY = "HvdlibQuery"

# The values of QUERY's `what`, and its answers in a single process. "index" is this rank's within
# the set, and "peers" is the set's size for a member and 1 for any other rank.
ANSWERS_ALONE = {
    "size": 1,
    "rank": 0,
    "local_size": 1,
    "local_rank": 0,
    "included": 1,
    "index": 0,
    "peers": 1,
}

DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


class Op(NamedTuple):
    kind: Kind | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[str, ...]


_PAIRED = ("key: string", "per_iteration: bool", "site: string", "ranks: list(int)")
_GROUP = ("T: list(type) >= 1", *_PAIRED)
_REDUCTION = (*_GROUP, "reduce_op: int", "prescale: string", "postscale: string")

OPS = {
    # Alone: outputs[i] = tensors[i] * prescale * postscale. Integers are scaled in float64, and
    # truncated after each factor.
    ALLREDUCE: Op(
        Kind.ALLREDUCE, ("tensors: T",), ("outputs: T",), (*_REDUCTION, "skip_alone: bool")
    ),
    # Alone: as ALLREDUCE.
    REDUCESCATTER: Op(Kind.REDUCESCATTER, ("tensors: T",), ("outputs: T",), _REDUCTION),
    # `rows` is flat: for each tensor, the rows that each member gave.
    # Alone: outputs[i] = tensors[i], where a 0-d tensor becomes one row.
    ALLGATHER: Op(
        Kind.ALLGATHER,
        ("tensors: T",),
        ("outputs: T", "rows: int64"),
        (*_GROUP, "skip_alone: bool"),
    ),
    # Alone: outputs[i] = tensors[i].
    BROADCAST: Op(Kind.BROADCAST, ("tensors: T",), ("outputs: T",), (*_GROUP, "root_rank: int")),
    # With `even`, `splits` is ignored and all rows are sent.
    # Alone: output = tensor[:sum(splits)], and received = [len(output)].
    ALLTOALL: Op(
        Kind.ALLTOALL,
        ("tensor: T", "splits: int32"),
        ("output: T", "received: int32"),
        ("T: type", *_PAIRED, "even: bool"),
    ),
    # Alone: 0.
    JOIN: Op(Kind.JOIN, (), ("last: int32",), ("site: string",)),
    # About the set of `ranks` or, if that is empty, of `process_set_id`. Alone: ANSWERS_ALONE.
    QUERY: Op(
        None,
        (),
        ("answer: int32",),
        (
            "what: {" + ", ".join(map(repr, ANSWERS_ALONE)) + "}",
            "process_set_id: int",
            "ranks: list(int)",
        ),
    ),
}
