"""Named operations pair up by their whole name, in any order."""

import ctypes
import itertools
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = pytest.mark.ranks(3)


def exchange(hvd, names, order=None):
    """Reduces a same-shaped tensor under each name, submitting in an order of this rank's own."""
    numbered = list(enumerate(names))
    random.Random(f"{hvd.rank()} {order}").shuffle(numbered)
    handles = [
        (number, hvd.allreduce_async(np.array([number, hvd.rank()]), name=name, op=hvd.Sum))
        for number, name in numbered
    ]
    for number, handle in reversed(handles):
        expected = [number * hvd.size(), sum(range(hvd.size()))]
        assert hvd.synchronize(handle).tolist() == expected, ascii(names[number][:40])


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("cache_capacity", [0, 7, 4096])
def test_thousands_in_flight_in_different_orders(start, cache_capacity):
    hvd = start(cache_capacity=cache_capacity)
    for step in range(2):
        exchange(hvd, [f"layer{number}.weight" for number in range(4200)], step)


def test_kinds_mix_in_any_order(hvd):
    rank, own = hvd.rank(), np.full(3, hvd.rank())
    calls = {
        "sum": (lambda name: hvd.allreduce_async(own, name=name, op=hvd.Sum), [3, 3, 3]),
        "copy": (lambda name: hvd.broadcast_async(own, 2, name), [2, 2, 2]),
        "rows": (lambda name: hvd.allgather_async(own[:rank], name), [1, 2, 2]),
        "part": (lambda name: hvd.reducescatter_async(own, name), [1]),
        "swap": (lambda name: hvd.alltoall_async(own, name=name), [[0, 1, 2], [1, 1, 1]]),
    }
    orders = list(itertools.permutations(calls))
    for turn in range(30):
        handles = {name: calls[name][0](name) for name in orders[(7 * turn + 41 * rank) % 120]}
        for name, handle in handles.items():
            assert np.array(hvd.synchronize(handle)).tolist() == calls[name][1], (turn, name)


def test_names_are_arbitrary_unicode(hvd):
    alike = ["\u00e9", "e\u0301", "E\u0301", "a", "a ", " a", "a\0", "a\0b", "\0", "\n", "?"]
    wide = ["\u91cd\u307f", "\U0001f600", "\ud83d\ude00", "\ud800", "\udc80", "\ufffd", "\\ud800"]
    official = ["unnamed #1", "0", "None", "%s{0}", "allreduce.noname.1"]
    for step in range(3):
        exchange(hvd, alike + wide + official, step)


def test_errors_quote_any_name(hvd):
    quotes = {"\u91cd\u307f": "'\u91cd\u307f'", "a\0b": "'a.+b'", "x\ud800y": "'x.+y'"}
    for name, quoted in quotes.items():
        with pytest.raises(hvd.MismatchError) as caught:
            hvd.allreduce(np.ones(hvd.rank()), name=name)
        assert re.search(quoted.encode(), str(caught.value).encode())

        handle = hvd.allreduce_async(np.ones(1), name=name)
        with pytest.raises(ValueError, match=f"{quoted}.*already in flight"):
            hvd.allreduce(np.ones(1), name=name)
        assert hvd.synchronize(handle).tolist() == [1]


def test_long_names_that_differ_only_at_the_end(hvd):
    """They are longer than a round's message, and together larger than the cache."""
    for step in range(2):
        exchange(hvd, [f"{number:x>65536}" for number in range(70)], step)


def murmur_twins():
    """Two 8-byte strings that libstdc++'s string hash mixes to words differing in the top bit.

    That bit passes through the hash's multiplications unchanged, so two such swaps cancel.
    """
    factor, modulus = 0xC6A4A7935BD1E995, 2**64
    rng = random.Random(0)
    while True:
        letters = "".join(chr(rng.randrange(1, rng.choice([0x80, 0x800]))) for _ in range(8))
        block = letters.encode()[:8]
        product = int.from_bytes(block, "little") * factor % modulus
        twin = (product ^ (1 << 63) ^ (1 << 16)) * pow(factor, -1, modulus) % modulus
        try:
            return block.decode(), twin.to_bytes(8, "little").decode()
        except UnicodeDecodeError:
            continue


def std_hash(text):
    function = ctypes.CDLL("libstdc++.so.6")._ZSt11_Hash_bytesPKvmm
    function.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t]
    function.restype = ctypes.c_size_t
    return function(text.encode(), len(text.encode()), 0xC70F6907)


@pytest.mark.parametrize("cache_capacity", [5, 4096])
def test_names_that_hash_alike_are_never_confused(start, cache_capacity):
    hvd = start(cache_capacity=cache_capacity)
    pairs = [2 * block for block in murmur_twins()]
    names = ["".join(parts) for parts in itertools.product(pairs, repeat=5)]
    assert len(set(names)) == 32
    assert len(set(map(std_hash, names))) == 1
    for step in range(3):
        exchange(hvd, names, step)


def test_a_name_in_flight_is_refused_with_both_call_sites(hvd):
    own = np.array([hvd.rank()])
    first = sys._getframe().f_lineno + 1
    handle = hvd.allreduce_async(own, name="loss", op=hvd.Sum)
    if hvd.rank() != 1:
        with pytest.raises(ValueError, match=r"'loss'.*already in flight") as caught:
            hvd.allgather(own, name="loss")
        assert f"{__file__}:{first}" in str(caught.value)
        assert f"{__file__}:{first + 3}" in str(caught.value)
    assert hvd.synchronize(handle).tolist() == [3]
    assert hvd.allgather(own, name="loss").tolist() == [0, 1, 2]


def test_one_name_may_be_in_flight_on_several_sets(hvd):
    sets = [hvd.global_process_set, *map(hvd.add_process_set, ([0, 1], [1, 2]))]
    handles = {
        members: hvd.allgather_async(np.array([hvd.rank()]), "same", members)
        for members in (sets if hvd.rank() % 2 else sets[::-1])
        if members.included()
    }
    for members, handle in handles.items():
        assert hvd.synchronize(handle).tolist() == members.ranks
    hvd.barrier()


def test_a_name_may_change_its_signature(hvd):
    for count, dtype, op in itertools.product((1, 2), ("int32", "float32"), (hvd.Sum, hvd.Max)):
        for _ in range(2):
            result = hvd.allreduce(np.full(count, hvd.rank(), dtype), name="reused", op=op)
            assert (result.dtype, result.tolist()) == (dtype, [3 if op == hvd.Sum else 2] * count)


def test_a_cached_name_is_evicted_while_one_rank_waits_for_it(start):
    hvd = start(cache_capacity=2)
    own = np.array([hvd.rank()])
    for turn in range(6):
        hvd.allreduce(own, name="waiting", op=hvd.Sum)
        early = hvd.rank() == turn % 3
        handle = hvd.allreduce_async(own + turn, name="waiting", op=hvd.Sum) if early else None
        exchange(hvd, [f"filler{number}" for number in range(turn)])
        handle = handle or hvd.allreduce_async(own + turn, name="waiting", op=hvd.Sum)
        assert hvd.synchronize(handle).tolist() == [3 + 3 * turn]


@pytest.mark.ranks(2, 3)
def test_threads_submit_named_operations_concurrently(hvd):
    def work(thread):
        results = []
        for step in range(40):
            own = np.full(20_000 if step % 8 == thread else 2, 100 * thread + step + hvd.rank())
            name = f"thread{thread}.{step % 3}"
            if (step + hvd.rank()) % 2:
                result = hvd.allreduce(own, name=name, op=hvd.Min)
            else:
                result = hvd.synchronize(hvd.allreduce_async(own, name=name, op=hvd.Min))
            results.append(np.unique(result).tolist())
        return results

    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(work, thread) for thread in range(6)]
        unnamed = [hvd.allreduce(np.array(step + hvd.rank()), op=hvd.Min) for step in range(40)]
    assert unnamed == list(range(40))
    for thread, future in enumerate(futures):
        assert future.result() == [[100 * thread + step] for step in range(40)]


def test_of_threads_that_race_for_a_name_exactly_one_wins(hvd):
    def attempt(_):
        try:
            return hvd.allreduce_async(np.array([hvd.rank()]), name="prize", op=hvd.Sum)
        except ValueError:
            return None

    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            (handle,) = filter(None, pool.map(attempt, range(4)))
            assert pool.submit(hvd.synchronize, handle).result().tolist() == [3]
