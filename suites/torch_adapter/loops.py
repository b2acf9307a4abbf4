"""Generates whole training loops, and runs them on the ranks and in one process.

A loop is a flat list of actions, so a rank that runs out of batches can stop between any two.
"""

import contextlib
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

import hvdlib.torch as hvd
from torch_adapter.reference import batch, error, mlp, sgd, unrelated_loss

# The first optimizer has the first two branches, and the second the third and the sparse table.
BRANCHES = 4
TABLE = 3


@dataclass(frozen=True)
class Loop:
    op: int
    passes_per_step: int
    scaled: bool
    named: bool
    # For each epoch, its actions and how many of them each rank runs before it joins.
    epochs: tuple
    # Whether it does something that the docs call ambiguous.
    may_raise: bool


@st.composite
def loops(draw, size):
    op, window = draw(st.sampled_from([hvd.Average, hvd.Sum])), draw(st.sampled_from([1, 1, 2, 3]))
    scaled, careful = draw(st.integers(0, 4)) == 0, draw(st.integers(0, 3)) > 0
    joins, epochs = draw(st.booleans()), []
    for epoch in range(draw(st.integers(1, 2))):
        actions, stops = [], []
        for _ in range(draw(st.integers(1, 4))):
            if scaled and epoch == 0:  # A GradScaler is known to its optimizer after one use.
                stops += [len(actions)] if actions else []
            else:
                stops.append(len(actions))
            start = len(actions)
            # After three plain steps in a row, native code has the gradients.
            actions += _plain_step(size) * draw(st.sampled_from([0, 0, 3] if window == 1 else [0]))
            actions += draw(one_step(size, window, scaled, careful, joins, actions))
            if stops:
                stops += [i + 1 for i in range(start, len(actions)) if actions[i][0] == "backward"]
        lengths = [len(actions)] * size
        if stops and joins:
            lengths = [draw(st.sampled_from([*stops, len(actions)])) for _ in lengths]
            lengths[draw(st.integers(0, size - 1))] = len(actions)
        epochs.append((tuple(actions), tuple(lengths)))
    return Loop(op, window, scaled, draw(st.booleans()), tuple(epochs), not careful)


def _plain_step(size):
    used = (frozenset(range(BRANCHES)),) * size
    return [("clear", "optimizer", True), ("backward", used, False, None), ("step", False)]


WAYS = st.sampled_from(["in place", "data", "numpy", "assign"])
CLEARS = st.tuples(st.just("clear"), st.sampled_from(["optimizer", "module"]), st.booleans())
ANY_CLEARS = CLEARS | st.just(("clear", "data", False))


@st.composite
def one_step(draw, size, window, scaled, careful, joins, before):
    was_skipped = not before or before[-1][0] == "skip"
    if not scaled and draw(st.integers(0, 4)) == 0:
        had_passes = any(action[0] == "backward" for action in before)
        must_clear = was_skipped or (careful and had_passes)
        actions = [draw(CLEARS)] * (must_clear or draw(st.booleans())) + [("fill", draw(WAYS))]
        if draw(st.booleans()):  # as after an overflow in master weights
            actions += [("synchronize",), ("fill", draw(WAYS)), ("synchronize",)]
        is_reduced = is_missed = is_complete = False
    else:
        actions = [draw(ANY_CLEARS)] if scaled or was_skipped or draw(st.integers(0, 3)) else []
        # Editing what an earlier step has left is ambiguous, unless a pass has added to it.
        first = [True] if careful and not actions else []
        reach = first + draw(st.lists(st.booleans(), min_size=1, max_size=3 - len(first)))
        passes, is_reduced, is_complete = draw(_passes(size, window, scaled, careful, joins, reach))
        is_missed = not all(reach)
        actions += passes
    if draw(st.booleans()):
        edits = [("clip",), ("scale", draw(WAYS)), ("drop", draw(st.integers(0, 3)))]
        edit = draw(st.sampled_from(edits + [("noise", draw(WAYS))] * 2 * is_complete))
        if not is_reduced or (is_missed and edit[0] == "noise") or draw(st.booleans()):
            actions.append(("synchronize",))
            is_reduced, is_missed = True, False
        actions += [("unscale",)] * scaled + [edit] + [("log",)] * draw(st.booleans())
    if not scaled and draw(st.integers(0, 4)) == 0:
        # A rank that joins hands over its local gradients, and cannot know of a skip to come.
        must_synchronize = (careful and is_missed) or (joins and not is_reduced)
        return [*actions, *[("synchronize",)] * must_synchronize, ("skip",)]
    return [*actions, ("step", draw(st.booleans()))]


@st.composite
def _passes(draw, size, window, scaled, careful, joins, reach):
    """Also whether they leave the gradients reduced, and have reached every weight."""
    actions, is_reduced, is_missed, is_complete = [], window == 1, not all(reach), False
    branches = st.frozensets(st.integers(0, BRANCHES - 1), max_size=3)
    for number, everyone in enumerate(reach, 1):
        local = draw(st.integers(0, 3)) == 0
        used = [frozenset(range(BRANCHES))] * size if everyone else draw(_each(branches, size))
        overflow = draw(st.sampled_from([None, None, None, *range(size)])) if scaled else None
        actions += [("backward", tuple(used), local, overflow)] + [("log",)] * draw(st.booleans())
        is_reduced &= not local
        is_complete |= everyone
        if number < len(reach) and draw(st.integers(0, 3)) == 0:
            between = draw(ANY_CLEARS | st.tuples(st.just("scale"), WAYS))
            # A rank that was missed can object only if it stays, and to an edit only if the next
            # pass adds to the edited gradients. Otherwise the loop is the same as a right one.
            is_evident = not joins and (between[0] == "clear" or reach[number])
            must_synchronize = not is_reduced or (is_missed and (careful or not is_evident))
            actions += [("synchronize",)] * must_synchronize + [between]
            is_complete &= between[0] != "clear"
    return actions, is_reduced, is_complete


def _each(strategy, size):
    return st.lists(strategy, min_size=size, max_size=size)


class Trainer:
    """What a rank and the reference do alike."""

    def __init__(self, loop):
        self.loop, self.clock = loop, 0
        self.model = nn.ModuleList(mlp(seed, (5, 8, 2)) for seed in range(TABLE))
        self.model.append(nn.Embedding(6, 3, sparse=True).double())
        self.parts = [self.model[:2], self.model[2:]]
        self.optimizers = [
            sgd(self.parts[0].parameters(), lr=0.05),
            torch.optim.SGD(self.parts[1].parameters(), lr=0.05),
        ]
        self.scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2, enabled=loop.scaled)
        self.is_unscaled = False

    def dense(self):
        return list(enumerate(self.model[:TABLE].parameters()))

    def loss(self, rank, branches, overflow):
        rows = torch.tensor([rank, self.clock % 6, rank])
        losses = [
            self.model[b](rows).sin().sum()
            if b == TABLE
            else error(self.model[b], rank, self.clock)
            for b in sorted(branches)
        ]
        return sum(losses, unrelated_loss()) * (torch.inf if overflow == rank else 1)

    def values(self, rank, index, parameter):
        return batch(rank, self.clock, index, shape=parameter.shape)

    def write(self, parameter, way, values):
        if way == "assign" or parameter.grad is None:
            parameter.grad = values.clone()
        elif way == "numpy":
            parameter.grad.numpy()[...] = values.numpy()
        else:
            (parameter.grad.data if way == "data" else parameter.grad).copy_(values)

    def clear(self, by, set_to_none):
        if by == "optimizer":
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none)
        elif by == "module":
            self.model.zero_grad(set_to_none)
        else:
            for _, parameter in self.dense():
                if parameter.grad is not None:
                    parameter.grad.data.zero_()
            self.model[TABLE].zero_grad()

    def scale(self, way):
        for _, parameter in self.dense():
            if parameter.grad is not None:
                self.write(parameter, way, parameter.grad * 0.5)

    def clip(self):
        nn.utils.clip_grad_norm_(self.parts[0].parameters(), 0.1)

    def drop(self, index):
        self.dense()[index][1].grad = None

    def noise(self, way):
        """In the last element only."""
        for index, parameter in self.dense():
            if parameter.grad is not None:
                changed = parameter.grad.clone()
                changed.view(-1)[-1] += self.own_noise(index, parameter).view(-1)[-1]
                self.write(parameter, way, changed)

    def unscale(self):
        self.scaler.scale(unrelated_loss())
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        self.is_unscaled = True

    def step(self, is_reversed):
        if not self.loop.scaled:
            for optimizer in self.optimizers[:: -1 if is_reversed else 1]:
                optimizer.step()
            return
        if not self.is_unscaled:
            self.unscale()
        used = [any(p.grad is not None for p in part.parameters()) for part in self.parts]
        for optimizer, is_used in zip(self.optimizers, used, strict=True):
            if is_used:
                self.scaler.step(optimizer)
        self.scaler.update(None if any(used) else self.scaler.get_scale())
        self.is_unscaled = False

    def skip(self):
        pass

    def outcome(self):
        momenta = [self.optimizers[0].state.get(p, {}) for p in self.parts[0].parameters()]
        weights = [parameter.detach() for parameter in self.model.parameters()]
        return [*weights, *(state.get("momentum_buffer") for state in momenta)]


class OnRanks(Trainer):
    def __init__(self, loop):
        super().__init__(loop)
        self.rank = hvd.rank()
        options = {"op": loop.op, "backward_passes_per_step": loop.passes_per_step}
        if loop.named and self.rank % 2:
            self.optimizers[0].param_groups[0]["params"].reverse()
        self.optimizers = [
            hvd.DistributedOptimizer(o, part.named_parameters() if loop.named else None, **options)
            for o, part in zip(self.optimizers, self.parts, strict=True)
        ]

    def run(self):
        for number, (actions, lengths) in enumerate(self.loop.epochs):
            for index, (name, *arguments) in enumerate(actions[: lengths[self.rank]]):
                self.clock = 100 * number + index
                getattr(self, name)(*arguments)
            if len(set(lengths)) > 1:
                hvd.join()

    def backward(self, used, local, overflow):
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers if local else ():
                stack.enter_context(optimizer.no_sync())
            self.scaler.scale(self.loss(self.rank, used[self.rank], overflow)).backward()

    def fill(self, way):
        for index, parameter in self.dense():
            self.write(parameter, way, self.values(self.rank, index, parameter))

    def own_noise(self, index, parameter):
        return self.values(self.rank, index, parameter)

    def synchronize(self):
        for optimizer in self.optimizers:
            optimizer.synchronize()

    def log(self):
        hvd.allreduce(torch.ones(()), name="log")


class InOneProcess(Trainer):
    def run(self):
        for number, (actions, lengths) in enumerate(self.loop.epochs):
            self.weight = 1 if self.loop.op == hvd.Sum else 1 / len(lengths)
            for index, (name, *arguments) in enumerate(actions):
                self.clock = 100 * number + index
                self.active = [rank for rank, length in enumerate(lengths) if index < length]
                getattr(self, name)(*arguments)

    def backward(self, used, local, overflow):
        for rank in self.active:
            self.scaler.scale(self.loss(rank, used[rank], overflow) * self.weight).backward()

    def fill(self, way):
        for index, parameter in self.dense():
            total = sum(self.values(rank, index, parameter) for rank in self.active)
            self.write(parameter, way, total * self.weight)

    def own_noise(self, index, parameter):
        return sum(self.values(rank, index, parameter) for rank in self.active) / len(self.active)

    def synchronize(self):
        pass

    log = synchronize
