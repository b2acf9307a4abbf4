"""Unnamed calls that look alike are refused where their call sites prove a skip, and only there."""

import re
import sys
import textwrap
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import hvdlib
from matching.skipping_programs import PAIRING, SKIPPING

pytestmark = pytest.mark.ranks(2)


def summing(hvd, **options):
    """It has no frame of its own, so the programs call the library directly."""
    return partial(hvd.allreduce, op=hvd.Sum, **options)


@pytest.mark.parametrize("cache_capacity", [0, 4096])
def test_a_skip_is_refused_on_both_ranks(start, cache_capacity):
    hvd = start(cache_capacity=cache_capacity)
    for program in SKIPPING:
        for rank in (0, 1, hvd.rank(), hvd.rank()):
            try:
                program(rank, summing(hvd))
                outcome = "paired"
            except hvd.MismatchError as error:
                outcome = "refused" if "call sites show" in str(error) else str(error)
            alike = len(set(hvd.allgather_object(rank, name="rank"))) == 1
            assert outcome == ("paired" if alike else "refused"), program.__name__


def test_alternatives_pair_up(hvd):
    for program in PAIRING * 2:
        program(hvd.rank(), summing(hvd))
        assert hvd.allgather_object(program.__name__) == [program.__name__] * 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("form", ["allreduce", "allreduce_", "allreduce_async", "allgather"])
def test_the_error_names_the_ranks_and_both_lines(hvd, form):
    call = getattr(hvd, form)
    line = sys._getframe().f_lineno + 4

    def step():
        if hvd.rank() == 1:
            finish(call(np.ones(3)))
        finish(call(np.zeros(3)))

    def finish(result):
        if form.endswith("async"):
            hvd.synchronize(result)

    with pytest.raises(hvd.MismatchError) as caught:
        step()
    here = re.escape(__file__)
    caught.match(f"ranks 0, 2 skipped the call at {here}:{line} and went on to {here}:{line + 1}")


def test_a_lenient_job_draws_no_conclusion_from_call_sites(start):
    for check in ("default", "lenient", "default"):
        hvd = start(check=check)
        with nullcontext() if check == "lenient" else pytest.raises(hvd.MismatchError):
            assert shifted(hvd) == [3, 5]
        hvd.shutdown()


def shifted(hvd):
    totals = [hvd.allreduce(1, op=hvd.Sum)] if hvd.rank() == 0 else []
    totals.append(hvd.allreduce(2, op=hvd.Sum))
    return totals if hvd.rank() == 0 else [*totals, hvd.allreduce(3, op=hvd.Sum)]


@pytest.mark.ranks(3)
def test_ranks_may_take_turns_between_barriers(hvd):
    for _ in range(hvd.rank()):
        hvd.barrier()
    hvd.barrier()
    for _ in range(hvd.size() - hvd.rank() - 1):
        hvd.barrier()
    assert hvd.allreduce(np.array(1), op=hvd.Sum) == 3


def test_a_skipped_barrier_is_refused(hvd):
    def program():
        if hvd.rank() == 0:
            hvd.barrier()
        hvd.barrier()
        hvd.barrier()

    with pytest.raises(hvd.MismatchError, match="rank 1 skipped"):
        program()


def close():
    if not hvdlib.is_initialized():
        return None
    total = hvdlib.allreduce(1, op=hvdlib.Sum)
    hvdlib.shutdown()
    return total


def test_a_rank_may_shut_down_early_and_then_again(start):
    totals = []
    if start().rank() == 0:
        totals.append(close())
    totals.append(close())
    assert totals[0] == 2


def test_one_name_pairs_them(hvd):
    def program():
        if hvd.rank() == 0:
            yield hvd.allreduce(np.array(1), name="either", op=hvd.Sum)
        yield hvd.allreduce(np.array(2), name="either", op=hvd.Sum)

    assert next(program()) == 3


@pytest.mark.ranks(3)
def test_a_skip_on_a_subset_is_refused(hvd):
    pair = hvd.add_process_set([0, 2])
    if pair.included():
        with pytest.raises(hvd.MismatchError, match="rank 2 skipped"):
            SKIPPING[0](hvd.rank(), summing(hvd, process_set=pair))
    hvd.barrier()


@pytest.mark.ranks(4)
def test_exchanges_with_two_neighbours_pair_across_lines(hvd):
    rank, last = hvd.rank(), hvd.size() - 1
    links = [hvd.add_process_set([left, left + 1]) for left in range(last)]
    for _ in range(3):
        if rank > 0:
            assert (
                hvd.allreduce(np.array(rank), op=hvd.Min, process_set=links[rank - 1]) == rank - 1
            )
        if rank < last:
            assert hvd.allreduce(np.array(rank), op=hvd.Min, process_set=links[rank]) == rank
    hvd.barrier()


@pytest.mark.parametrize("same_program", [True, False])
def test_a_script_needs_no_source_file_and_may_lie_anywhere(hvd, same_program):
    source = textwrap.dedent("""
        if rank == 0:
            total(1)
        total(2)
    """)
    other = "\n\n\ntotal(1)\ntotal(2)"
    text = source if same_program or hvd.rank() == 0 else other
    code = compile(text, f"/no/such/folder{hvd.rank()}/train.py", "exec")
    run = partial(exec, code, {"rank": hvd.rank(), "total": summing(hvd)})
    if same_program:
        with pytest.raises(hvd.MismatchError, match=r"train.py:3 and went on to .*train.py:4"):
            run()
    else:
        run()
    assert hvd.allreduce(np.array(hvd.rank()), op=hvd.Sum) == 1


def test_a_long_script_of_many_call_sites(hvd):
    source = "".join(f"if rank < 2:\n    assert total({n}) == {2 * n}\n" for n in range(400))
    exec(source + source.replace("if rank < 2:\n    ", ""), {"rank": 0, "total": summing(hvd)})
    assert hvd.allreduce(np.array(hvd.rank()), op=hvd.Sum) == 1
