"""Reads a MetaGraphDef. A *body* is the list of nodes of its main graph or of one function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

# TensorFlow's generated message classes have no type information.
Proto = Any

MAIN_GRAPH = ""
_LIBRARIES = ("Horovod", "Hvdlib")


class Collective(NamedTuple):
    """A node that needs hvdlib or Horovod, be it only to read the rank or the size."""

    body: str
    name: str
    op: str

    def __str__(self) -> str:
        where = f"function {self.body}" if self.body else "the main graph"
        return f"{self.op} {self.name!r} in {where}"


class Edge(NamedTuple):
    """One input of a node: "^node", "node", "node:1" or, in a function, "node:port:1"."""

    node: str
    port: str
    number: int
    control: bool

    @classmethod
    def parse(cls, text: str) -> Edge:
        node, *rest = text.removeprefix("^").split(":")
        number = int(rest.pop()) if rest and rest[-1].isdigit() else 0
        return cls(node, rest[0] if rest else "", number, text.startswith("^"))


def data_inputs(node: Proto) -> list[str]:
    return [text for text in node.input if not text.startswith("^")]


def functions(meta_graph: Proto) -> dict[str, Proto]:
    return {f.signature.name: f for f in meta_graph.graph_def.library.function}


def bodies(meta_graph: Proto) -> dict[str, Proto]:
    nested = {name: function.node_def for name, function in functions(meta_graph).items()}
    return {MAIN_GRAPH: meta_graph.graph_def.node} | nested


def is_collective_op(op: str) -> bool:
    return op.startswith(_LIBRARIES)


def collectives(meta_graph: Proto) -> list[Collective]:
    found = bodies(meta_graph)
    return sorted(
        Collective(body, node.name, node.op)
        for body, nodes in found.items()
        for node in nodes
        # A node may name a function as its op, and a function may have any name.
        if is_collective_op(node.op) and node.op not in found
    )


def function_attributes(node: Proto) -> Iterator[str]:
    """The functions that the node's attributes name."""
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func.name
        yield from (function.name for function in value.list.func)
