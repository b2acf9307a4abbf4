"""The language of generated programs. Steps with one `label` are one line of the program."""

from dataclasses import dataclass

from collectives.oracle import numbers


@dataclass(frozen=True)
class Call:
    """Exactly what ranks must agree on, so two calls match if and only if they are equal."""

    kind: str
    dtype: str | None = None
    shapes: tuple = ()  # a first dimension of None is one in which ranks differ
    op: int | None = None
    postscale: float = 1.0
    root: int | None = None


@dataclass(frozen=True)
class Submit:
    label: int
    members: tuple
    name: str | None
    call: Call
    blocking: bool
    in_place: bool

    def splits(self, rank):
        return [(self.label + rank * peer + peer) % 3 for peer in self.members]

    def inputs(self, rank):
        rows = sum(self.splits(rank))
        shapes = [(rows, *shape[1:]) if None in shape else shape for shape in self.call.shapes]
        return [
            numbers(self.call.dtype, shape, rank, 10 * self.label + index)
            for index, shape in enumerate(shapes)
        ]


@dataclass(frozen=True)
class Message:
    """A send to `peer`, or a receive from it, which None lets be any member."""

    label: int
    members: tuple
    sends: bool
    peer: int | None
    tag: int
    dtype: str
    shape: tuple
    blocking: bool

    def tensor(self, rank):
        return numbers(self.dtype, self.shape, rank, self.label)


@dataclass(frozen=True)
class Wait:
    label: int


@dataclass(frozen=True)
class Reject:
    """An extra call that raises: for its dtype if it is unnamed, else for a name in flight."""

    label: int
    members: tuple
    name: str | None
    from_the_usual_line: bool


@dataclass(frozen=True)
class Join:
    label: int


@dataclass(frozen=True)
class AddSet:
    label: int
    members: tuple


@dataclass(frozen=True)
class RemoveSet:
    label: int
    members: tuple


@dataclass(frozen=True)
class Job:
    """Each rank calls init, runs its script, and shuts down without a barrier."""

    settings: dict
    scripts: list

    def _repr_pretty_(self, printer, cycle):
        """How hypothesis shows a failing job."""
        lines = [f"Job with {self.settings}"]
        for rank, script in enumerate(self.scripts):
            lines += [f"rank {rank}:", *(f"  {step}" for step in script)]
        printer.text("\n".join(lines))


@dataclass(frozen=True)
class Raised:
    """An outcome. The others are a list of arrays, or what a call returned."""

    error: str
    ranks: list | None
    message: str
