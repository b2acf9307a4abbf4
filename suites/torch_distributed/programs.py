"""Random programs of torch.distributed calls, and what they must leave in each rank's tensors.

Every rank draws the same program, and can compute any peer's inputs. An operation is a function of
a `Site`, one rank's view of one call. It asks the site for tensors, saying what each must hold in
the end, makes the call and returns its works. Values are small integers, so no order of reduction
rounds them.
"""

import functools
import math
import os
import random
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from torch_distributed.operations import OPERATIONS

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMPLEX = [torch.complex64, torch.complex128]
REDUCIBLE = {
    "SUM": [*FLOATS, *INTEGERS, *COMPLEX, torch.bool],
    "AVG": [*FLOATS, *COMPLEX],
    "PREMUL_SUM": FLOATS,
    "PRODUCT": [*FLOATS, *INTEGERS, torch.bool],
    "MIN": [*FLOATS, *INTEGERS, torch.bool],
    "MAX": [*FLOATS, *INTEGERS, torch.bool],
    "BAND": [*INTEGERS, torch.bool],
    "BOR": [*INTEGERS, torch.bool],
    "BXOR": [*INTEGERS, torch.bool],
}
COMBINE = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
LAYOUTS = ["contiguous", "contiguous", "offset", "transposed", "stepped"]
ENDINGS = ["blocking", "blocking", "wait", "wait", "future", "callback", "poll"]
FILLER = 101
NOT_IN_GLOO = {"all_gather_uneven", "all_to_all_uneven"}


@dataclass(frozen=True)
class Call:
    seed: int
    operation: str
    members: tuple[int, ...]
    op: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    layouts: tuple[str, ...]  # of a rank's tensors in turn, starting at the rank's number
    ending: str


def draw_shape(chooser, dtype):
    kind = chooser.choices(["empty", "small", "medium", "large"], [2, 12, 5, 1])[0]
    if kind == "empty":
        return chooser.choice([(0,), (0, 3), (2, 0)])
    if kind == "small":
        return tuple(chooser.randint(1, 6) for _ in range(chooser.randint(1, 3)))
    exponent = chooser.randint(8, 17) if kind == "medium" else chooser.randint(18, 22)
    count = 2**exponent // dtype.itemsize + chooser.randint(-1, 1)
    return chooser.choice([(count,), (count // 3, 3)])


def draw_program(seed, size, length):
    """The members of each group, the first being the default one, and the calls."""
    chooser, everyone = random.Random(seed), tuple(range(size))
    subsets = {tuple(sorted(chooser.sample(everyone, count))) for count in (1, 2, 2)} - {everyone}
    groups, calls = [everyone, *sorted(subsets)], []
    for number in range(length):
        operation = chooser.choice(list(OPERATIONS))
        op = chooser.choice(["SUM", "SUM", *REDUCIBLE]) if "reduce" in operation else "SUM"
        dtype = chooser.choice(REDUCIBLE[op])
        if operation == "sparse_all_reduce":
            op, dtype = "SUM", chooser.choice([torch.float32, torch.float64, torch.int64])
        members = chooser.choice([everyone, everyone, *groups])
        shape, layouts = draw_shape(chooser, dtype), tuple(chooser.choices(LAYOUTS, k=5))
        ending = chooser.choice(ENDINGS)
        calls.append(
            Call(seed * length + number, operation, members, op, dtype, shape, layouts, ending)
        )
    return groups, calls


def for_gloo(call):
    """The call in a form that Gloo gets right and that has the same results, if there is one.

    Gloo takes strided tensors for contiguous ones, and some of its works have no future or complete
    only in `wait`.
    """
    if call.op == "PREMUL_SUM" or call.dtype == torch.int16 or call.operation in NOT_IN_GLOO:
        return None
    if call.operation == "recv_from_any_source" and 0 in call.shape:
        return None
    if call.dtype.is_complex and call.operation == "gather":
        return None
    ending = "blocking" if call.ending == "blocking" else "wait"
    return replace(call, layouts=("contiguous",), ending=ending)


def lay_out(values, layout):
    """A tensor with these values, and the flat storage around it."""
    count = values.numel()
    storage = values.new_full((2 * count + 2 if layout == "stepped" else count + 2,), FILLER)
    if layout == "transposed":
        reverse = range(values.dim())[::-1]
        tensor = storage[:count].view(values.shape[::-1]).permute(*reverse)
    else:
        parts = {"offset": storage[1:], "stepped": storage[::2]}
        tensor = parts.get(layout, storage)[:count].view(values.shape)
    return tensor.copy_(values), storage


class Site:
    def __init__(self, call, group):
        self.call, self.group, self.shape = call, group, call.shape
        self.rank, self.size = call.members.index(dist.get_rank()), len(call.members)
        self.ranks = range(self.size)
        self.root = self.choose("root", self.ranks)
        self.options = {"group": group, "async_op": call.ending != "blocking"}
        self.op = getattr(dist.ReduceOp, call.op)
        if call.op == "PREMUL_SUM":
            self.op = dist.ReduceOp.PREMUL_SUM(0.5)
        self.results = []  # pairs of what is there and what should be
        self._storages = []
        self._works = []

    def choose(self, topic, choices):
        """The same choice on every rank."""
        return random.Random(f"{self.call.seed} {topic}").choice(choices)

    def uneven(self, *topic):
        return (self.choose(topic, [0, 1, self.shape[0], self.shape[0] + 2]), *self.shape[1:])

    def values(self, rank, slot=0, shape=None):
        dtype, shape = self.call.dtype, shape or self.shape
        generator = torch.Generator().manual_seed(hash((self.call.seed, rank, slot)) % 2**31)
        if dtype.is_floating_point or dtype.is_complex:
            limit = int(1 / torch.finfo(dtype).eps) // 8
        else:
            limit = 2 if dtype == torch.bool else torch.iinfo(dtype).max // 4
        if self.call.op in ("PRODUCT", "AVG"):
            limit = min(limit, 4)
        # Drawing is slow, so a run of prime length repeats.
        count, low = math.prod(shape), -limit if dtype.is_signed else 0
        run = torch.randint(low, limit, (2, min(count, 4099)), generator=generator)
        run = torch.complex(*run.double()) if dtype.is_complex else run[0]
        if self.call.op == "AVG":
            run = run * self.size
        return run.to(dtype).repeat(count // 4099 + 1)[:count].view(shape)

    def reduced(self, slot=0, shape=None):
        parts = [self.values(rank, slot, shape) for rank in self.ranks]
        total = functools.reduce(COMBINE.get(self.call.op, torch.add), parts)
        if self.call.op == "AVG" and total.is_complex():
            return torch.view_as_complex(torch.view_as_real(total) / self.size)
        divisor = {"AVG": self.size, "PREMUL_SUM": 2}.get(self.call.op)
        return total / divisor if divisor else total

    def tensor(self, before, after):
        """`after` is None where the call may leave anything."""
        layouts = self.call.layouts
        layout = layouts[(self.rank + len(self._storages)) % len(layouts)]
        tensor, storage = lay_out(before, layout)
        self._storages.append((tensor, storage, layout))
        if after is not None:
            self.results.append((tensor, after))
        return tensor

    def input(self, values):
        return self.tensor(values, values)

    def output(self, expected):
        return self.tensor(torch.full_like(expected, FILLER), expected)

    def start(self):
        works = OPERATIONS[self.call.operation](self)
        self._works = [work for work in (works if isinstance(works, list) else [works]) if work]
        if self.call.ending == "callback" and self._works:
            futures = torch.futures.collect_all([work.get_future() for work in self._works])
            self._seen = futures.then(lambda _: self._copy_of_results())

    def finish(self):
        """The results, as they are as soon as the call counts as complete."""
        if self.call.ending == "callback" and self._works:
            return self._seen.wait()
        for work in self._works:
            if self.call.ending == "future":
                work.get_future().wait()
            elif self.call.ending == "poll":
                while not work.is_completed():
                    os.sched_yield()
            else:
                work.wait()
        return self._copy_of_results()

    def _copy_of_results(self):
        return [
            actual.to_dense().clone() if torch.is_tensor(actual) else actual
            for actual, _ in self.results
        ]

    def faults(self, results):
        for number, (actual, (_, expected)) in enumerate(zip(results, self.results, strict=True)):
            if not equal(actual, expected):
                yield f"result {number} is {actual}, not {expected}"
        for tensor, storage, layout in self._storages:
            if not torch.equal(storage, lay_out(tensor, layout)[1]):
                yield f"the storage around a tensor ({layout}) has changed"


def equal(first, second):
    if torch.is_tensor(first):
        return first.dtype == second.dtype and torch.equal(first, second)
    return first == second


def run(groups, calls):
    """This rank's results by call, and how they differ from what is expected.

    Up to six calls are in flight, and each rank finishes them in an order of its own.
    """
    handles = {members: dist.new_group(list(members)) for members in groups[1:]}
    chooser, pending, results, faults = random.Random(calls[0].seed + dist.get_rank()), [], {}, []

    def finish(site):
        results[site.call.seed] = outcome = site.finish()
        faults.extend(f"{site.call}: {fault}" for fault in site.faults(outcome))

    def attempt(step, site):
        try:
            step(site)
        except Exception as error:
            error.add_note(f"in {site.call}")
            raise

    for call in calls:
        if dist.get_rank() in call.members:
            attempt(Site.start, site := Site(call, handles.get(call.members)))
            if call.ending == "blocking":
                attempt(finish, site)
            else:
                pending.append(site)
        while len(pending) > chooser.randint(1, 12) // 2:
            attempt(finish, pending.pop(chooser.randrange(len(pending))))
    for site in reversed(pending):
        attempt(finish, site)
    dist.barrier()
    for members, handle in handles.items():
        if dist.get_rank() in members:
            dist.destroy_process_group(handle)
    return results, faults
