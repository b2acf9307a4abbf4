"""Strategies for whole jobs that cannot deadlock.

A job is a series of *phases*, each a list of operations. In an *ordered* phase all ranks follow
that list, so any call may block. In a *shuffled* one each rank submits in its own order, and waits
only afterwards. A rank may *stop* partway, to join or, in the last phase, to shut down.
"""

import itertools
from dataclasses import replace

from hypothesis import strategies as st

from hvdlib import Average, Max, Product, Sum
from model.steps import AddSet, Call, Job, Join, Message, Reject, RemoveSet, Submit, Wait

# Few names and calls, so that they recur and meet the cache.
NAMES = [None, None, None, "a", "b", "\u00e7", "long"]
KINDS = ["allreduce"] * 4 + ["allgather", "broadcast", "alltoall", "reducescatter", "barrier"]
KINDS += ["reduce", "gather", "scatter"]
ROOTED = ("broadcast", "reduce", "gather", "scatter")
# The last is too large to be sent before it is received.
MESSAGES = [("int32", ()), ("float32", (0,)), ("float32", (5, 2)), ("int32", (70_001,))]
FROM_ANY = 9  # The tag of such receives, which so take no message that another is waiting for.
SETTINGS = {
    "cache_capacity": [4096, 0, 1, 2, 3],
    "fusion_threshold": [1 << 26, 0, 64],
    "pull_threshold": [0, 1],
    "check": ["default", "strict"],
}


def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def calls(draw):
    kind = draw(st.sampled_from(KINDS))
    if kind == "barrier":
        return Call(kind)
    if kind in ("allgather", "alltoall", "gather", "scatter"):
        shapes = [(None,), (None, 0), (None, 3000)]
    else:
        shapes = [(2,), (5, 2), (0,), (3001, 3)]
    most = 1 if kind in (*ROOTED, "alltoall") else draw(st.sampled_from([1, 1, 3]))
    chosen = draw(st.lists(st.sampled_from(shapes), min_size=1, max_size=most))
    call = Call(kind, draw(st.sampled_from(["float32", "float16", "int32"])), tuple(chosen))
    if kind in ("allreduce", "reducescatter", "reduce"):
        op = draw(st.sampled_from([Sum, Average, Max, Product]))
        return replace(call, op=op, postscale=draw(st.sampled_from([1.0, 1.0, 0.5])))
    return call


class Author:
    def __init__(self, draw, size):
        self.draw = draw
        self.everyone = tuple(range(size))
        self.sets = []
        self.calls = draw(st.lists(calls(), min_size=1, max_size=4))
        self.labels = itertools.count()
        self.scripts = [[] for _ in self.everyone]

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def change_sets(self):
        subsets = [
            members
            for count in reversed(range(1, len(self.everyone)))
            for members in itertools.combinations(self.everyone, count)
        ]
        for _ in range(self.pick([0, 1, 2, 3]) if subsets else 0):
            members = self.pick(subsets)
            known = members in self.sets
            (self.sets.remove if known else self.sets.append)(members)
            step = (RemoveSet if known else AddSet)(next(self.labels), members)
            for script in self.scripts:
                script.append(step)

    def call_on(self, members):
        call = self.pick(self.calls)
        return replace(call, root=self.pick(members)) if call.kind in ROOTED else call

    def operations(self, ordered):
        """For each operation, every member's side of it."""
        operations, taken = [], set()
        for _ in range(self.draw(st.integers(1, 10))):
            members = self.pick([self.everyone] * (1 + len(self.sets)) + self.sets)
            name, call = self.pick(NAMES), self.call_on(members)
            if call.kind == "barrier" and not ordered:
                continue
            if call.kind == "barrier" or (members, name) in taken:
                name = None
            taken.add((members, name))
            step = Submit(next(self.labels), members, name, call, False, self.draw(st.booleans()))
            sides = dict.fromkeys(members, step)
            if self.draw(one_in(8)) and (other := self.call_on(members)).kind != "barrier":
                sides[self.pick(members)] = replace(step, call=other)
            operations.append(sides)
        return operations

    def shuffled(self, submits):
        """Unnamed operations keep their order within each set."""
        queues = {step.members: [] for step in submits}
        for step in submits:
            if step.name is None:
                queues[step.members].append(step)
        return [
            step if step.name else queues[step.members].pop(0)
            for step in self.draw(st.permutations(submits))
        ]

    def submit(self, script, step):
        if self.draw(one_in(12)):
            script.append(Reject(next(self.labels), step.members, None, self.draw(st.booleans())))
        script.append(step)
        if step.name and not step.blocking and self.draw(one_in(8)):
            script.append(Reject(next(self.labels), step.members, step.name, True))

    def script_phase(self, rank, submits, ordered, ending, join):
        script = self.scripts[rank]
        stop = len(submits) - (self.draw(st.integers(0, len(submits))) if ending else 0)
        blocks = self.pick([[False], [True], [False, True]]) if ordered else [False]
        submits = submits if ordered else self.shuffled(submits)
        waits = []
        for index, step in enumerate(submits):
            # join excuses a rank from the global set alone.
            if index >= stop and (ending != "join" or step.members == self.everyone):
                continue
            blocking = step.call.kind == "barrier" or (index < stop and self.pick(blocks))
            self.submit(script, replace(step, blocking=blocking))
            waits += [] if blocking else [Wait(step.label)]
        script += [join] * (ending == "join")
        if ending != "abandon":
            script += self.draw(st.permutations(waits))

    def message(self, blocking):
        """Each side's rank and step."""
        members = self.pick([self.everyone, *self.sets])
        source, target = self.pick(members), self.pick(members)
        tag = self.pick([0, 0, 1] if blocking else [0, 0, 1, FROM_ANY])
        form = MESSAGES[2] if tag == FROM_ANY else self.pick(MESSAGES)
        taken = self.pick(MESSAGES) if tag != FROM_ANY and self.draw(one_in(8)) else form
        blocking &= source != target
        peer = None if tag == FROM_ANY else source
        return [
            (source, Message(next(self.labels), members, True, target, tag, *form, blocking)),
            (target, Message(next(self.labels), members, False, peer, tag, *taken, blocking)),
        ]

    def add_messages(self, starts):
        """Some start anywhere in the phase, which begins at `starts`, and others block after it."""
        waits = [[] for _ in self.everyone]
        for _ in range(self.pick([0, 2, 6])):
            for rank, step in self.message(blocking=False):
                script = self.scripts[rank]
                script.insert(self.draw(st.integers(starts[rank], len(script))), step)
                waits[rank].append(Wait(step.label))
        for script, own in zip(self.scripts, waits, strict=True):
            script += self.draw(st.permutations(own))
        for _ in range(self.pick([0, 3])):
            sides = self.message(blocking=True)
            for rank, step in sides:
                self.scripts[rank].append(step)
            for rank, step in sides:
                self.scripts[rank] += [] if step.blocking else [Wait(step.label)]

    def phase(self, last):
        self.change_sets()
        starts = list(map(len, self.scripts))
        ordered = self.draw(st.booleans())
        choices = [[None], [None], ["join"]]
        if last:
            # A rank that waits before it leaves could wait for one that skipped what it did not.
            leaving = ["leave", "abandon"] if ordered else ["abandon"]
            choices += [[None, *leaving], ["join", *leaving]]
        endings = self.pick(choices)
        operations = self.operations(ordered)
        if "join" in endings:
            # A barrier always blocks, and a rank that blocks after its stop never comes to join.
            operations = [
                sides
                for sides in operations
                if len(sides) == len(self.everyone)
                or all(step.call.kind != "barrier" for step in sides.values())
            ]
        join = Join(next(self.labels))
        for rank in self.everyone:
            submits = [sides[rank] for sides in operations if rank in sides]
            self.script_phase(rank, submits, ordered, self.pick(endings), join)
        if set(endings) <= {None, "join"}:
            self.add_messages(starts)


@st.composite
def jobs(draw):
    author = Author(draw, draw(st.sampled_from([2, 3, 4, 3, 4, 1])))
    for remaining in reversed(range(draw(st.integers(1, 5)))):
        author.phase(last=remaining == 0)
    settings = {name: author.pick(values) for name, values in SETTINGS.items()}
    return Job(settings, author.scripts)


programs = st.lists(jobs(), min_size=1, max_size=2)
