"""Collectives drawn from a seed, at sizes on either side of every threshold, against NumPy.

A test is one job: a backend, a rank count, hosts, settings and process sets. The first 22 have each
backend with each rank count up to 4. TEST_SEED gives other draws, and TEST_JOBS more of them.
"""

import itertools
import os
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import hvdlib
from collectives import oracle
from collectives.thresholds import KIB, REDUCING, thresholds

SEED = int(os.environ.get("TEST_SEED", "0"))
JOBS = int(os.environ.get("TEST_JOBS", "22"))
BACKENDS = ["shm", "cma", "mpi", "tcp", "shm+mpi", "shm+tcp"]
# Long tensors repeat a short block. Its length is prime, so a misplaced piece still shows.
PERIOD = 251


@dataclass(frozen=True)
class Call:
    kind: str
    ranks: tuple[int, ...]
    dtype: str
    count: int  # elements of the tensor, or of its longest part
    op: int
    factors: tuple[float, float]
    magnitude: float
    root: int  # the member that broadcasts, or has the longest part
    in_place: bool
    is_async: bool
    grouped: bool
    shared: tuple[bool, ...]  # whether each member's tensor comes from hvdlib.empty
    seed: int


def draw_jobs() -> Iterator[tuple[str, int]]:
    rng = random.Random(SEED)
    for most_ranks in itertools.chain([4], itertools.repeat(6)):
        jobs = itertools.product(BACKENDS, range(1, most_ranks + 1))
        deck = [(backend, size) for backend, size in jobs if size > 1 or "+" not in backend]
        yield from rng.sample(deck, len(deck))


def draw_settings(rng: random.Random, backend: str, size: int, rank: int) -> dict[str, Any]:
    settings = {
        "backend": {"cma": "shm", "shm+mpi": "auto", "shm+tcp": "auto"}.get(backend, backend),
        "fusion_threshold": rng.choice([0, 64 * KIB, 64 << 20, 64 << 20]),
    }
    if backend == "cma":
        settings["pull_threshold"] = rng.choice([1, 100 * KIB])
    elif backend != "shm":
        settings["pull_threshold"] = 0
    if "+" in backend:
        hosts = [0, 1, *(rng.choice([0, 1, 1, 2]) for _ in range(size - 2))]
        settings["host_id"] = f"host{rng.sample(hosts, size)[rank]}"
    return settings


def draw_call(rng: random.Random, kind: str, ranks: tuple[int, ...], edge: int, side: int) -> Call:
    dtype = rng.choice(rng.choice([oracle.DTYPES, oracle.FLOATS]))
    ops = list(oracle.ops_for(dtype).values())
    if len(ranks) > 4:
        ops.remove(hvdlib.Product)  # The oracle's products are exact for four factors.
    op = rng.choice(rng.choice([ops, ops[:2]]))
    factors = rng.choice([(1.0, 1.0)] * 3 + [(0.5, 1.0), (1.0, -2.0), (0.125, 2.0)])
    magnitude = 1.0
    if dtype == "bool":
        factors = (1.0, 1.0)
    elif dtype == "float32" and op == hvdlib.Average and rng.random() < 0.3:
        factors, magnitude = (1.0, 1.0), 2.0**126  # The sum overflows, and is done again.
    # Either side of a threshold is whole elements away from it, whether or not it divides evenly.
    count = max(edge // np.dtype(dtype).itemsize + side, 0)
    sharing = rng.choice([0, 0, 0.7, 1])
    return Call(
        kind=kind,
        ranks=ranks,
        dtype=dtype,
        count=count,
        op=op,
        factors=factors,
        magnitude=magnitude,
        root=rng.randrange(len(ranks)),
        in_place=kind in ("allreduce", "broadcast") and rng.random() < 0.5,
        is_async=rng.random() < 0.3,
        grouped=kind in (*REDUCING, "allgather") and rng.random() < 0.25,
        shared=tuple(rng.random() < sharing for _ in ranks),
        seed=rng.randrange(1 << 32),
    )


def repeated(block: np.ndarray, count: int) -> np.ndarray:
    return np.tile(block, count // len(block) + 1)[:count]


def prepare(
    call: Call, member: int, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The member's input, the result that it must get, and the call's other arguments."""
    members = len(call.ranks)
    blocks = oracle.everyones(call.dtype, (PERIOD,), members, seed)
    if call.kind in REDUCING:
        if call.magnitude != 1:
            blocks = [block * block.dtype.type(call.magnitude) for block in blocks]
        total = repeated(oracle.reduced(blocks, call.op, *call.factors), count)
        expected = total if call.kind == "allreduce" else oracle.share(total, member, members)
        how = dict(zip(("prescale_factor", "postscale_factor"), call.factors, strict=True))
        return repeated(blocks[member], count), expected, how | {"op": call.op}
    if call.kind == "broadcast":
        expected = repeated(blocks[call.root], count)
        return repeated(blocks[member], count), expected, {"root_rank": call.ranks[call.root]}

    rng = random.Random(seed)
    parts = [rng.choices([0, count // 9, count // 2, count], k=members) for _ in blocks]
    parts[call.root][0] = count
    if call.kind == "allgather":
        inputs = [repeated(block, own[0]) for block, own in zip(blocks, parts, strict=True)]
        return inputs[member], np.concatenate(inputs), {}
    received = [
        repeated(np.roll(block, -sum(own[:member])), own[member])
        for block, own in zip(blocks, parts, strict=True)
    ]
    own = repeated(blocks[member], sum(parts[member]))
    return own, np.concatenate(received), {"splits": parts[member]}


def check(call: Call, process_set: hvdlib.ProcessSet) -> None:
    member = call.ranks.index(hvdlib.rank())
    counts = [call.count, 0, 37] if call.grouped else [call.count]
    cases = [prepare(call, member, count, call.seed + n) for n, count in enumerate(counts)]
    allocate = hvdlib.empty if call.shared[member] else np.empty
    tensors = [allocate(own.shape, own.dtype) for own, _, _ in cases]
    for tensor, (own, _, _) in zip(tensors, cases, strict=True):
        tensor[...] = own

    name = "grouped_" * call.grouped + call.kind + "_async" * call.is_async + "_" * call.in_place
    given = tensors if call.grouped else tensors[0]
    result = getattr(hvdlib, name)(given, process_set=process_set, **cases[0][2])
    if call.is_async:
        result = hvdlib.synchronize(result)
    results = result if call.grouped else [result[0] if call.kind == "alltoall" else result]

    label = f"TEST_SEED={SEED}: {call}"
    for result, tensor, (own, expected, _) in zip(results, tensors, cases, strict=True):
        oracle.assert_equal(result, expected, label)
        oracle.assert_equal(tensor, expected if call.in_place else own, f"the input of {label}")


@pytest.mark.parametrize(
    ("number", "route"),
    [
        pytest.param(
            number,
            backend,
            id=f"{number}-{backend}-ranks{size}",
            # Hosts talk by TCP in a job that was started without MPI.
            marks=pytest.mark.ranks(size, mpi=backend != "shm+tcp", timeout=300),
        )
        for number, (backend, size) in enumerate(itertools.islice(draw_jobs(), JOBS))
    ],
)
@pytest.mark.parametrize("backend", ["auto"], ids=[f"seed{SEED}"])
def test_drawn_collectives_match_numpy(start, world, number, route):
    rng = random.Random(f"{SEED}/{number}")
    settings = draw_settings(rng, route, world.size, world.rank)
    start(**settings)
    everyone = tuple(range(world.size))
    sets = {everyone: hvdlib.global_process_set}
    for size in sorted({1, rng.randint(1, world.size), world.size - 1} - {0, world.size}):
        ranks = tuple(sorted(rng.sample(everyone, size)))
        sets[ranks] = hvdlib.add_process_set(ranks)

    pull_threshold = settings.get("pull_threshold")
    for index in range(len(thresholds(1, pull_threshold))):
        for side in (-1, 0, 1):
            ranks = rng.choice(rng.choice([[everyone], list(sets)]))
            edge, kinds = thresholds(len(ranks), pull_threshold)[index]
            call = draw_call(rng, rng.choice(kinds), ranks, edge, side)
            if world.rank in ranks:
                check(call, sets[ranks])


@pytest.mark.ranks(1)
def test_every_size_in_the_host_algorithms_is_among_the_thresholds():
    native = Path(__file__).parents[2] / "native"
    files = [path for part in ("algorithms", "backends") for path in (native / part).rglob("*.*")]
    # No collective uses the rings for messages. matching/test_messages.py has their sizes.
    texts = [path.read_text() for path in files if path.stem != "message_rings"]
    on_host = "".join(text for text in texts if not re.search("gpu|nccl", text, re.IGNORECASE))
    sizes = {int(a) << int(b) for a, b in re.findall(r"size_t\{(\d+)\} << ([12]0)", on_host)}
    assert sizes
    assert sizes <= {edge for edge, _ in thresholds(1, 0)}
