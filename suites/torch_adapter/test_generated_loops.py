"""Generated training loops end as they do in one process, or in a documented error.

TEST_SEED and TEST_LOOPS choose other loops, and more.
"""

import os
import re
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings

import hvdlib
from torch_adapter.loops import InOneProcess, OnRanks, loops
from torch_adapter.reference import bits

LOOPS = int(os.environ.get("TEST_LOOPS", "100"))
DOCUMENTED = re.compile(r"call synchronize\(\) first|It is ambiguous")

pytestmark = [
    pytest.mark.ranks(2, 3, timeout=120 + 2 * LOOPS),
    pytest.mark.usefixtures("small_buckets"),
]


def train(loop):
    """The outcome, or the error. All ranks get that in the same round, or as their peers leave."""
    trainer = OnRanks(loop)
    try:
        trainer.run()
        hvdlib.barrier()
    except hvdlib.HorovodInternalError as error:
        hvdlib.shutdown()
        return f"{type(error).__name__}: {error}"
    finally:
        for optimizer in trainer.optimizers:
            optimizer.detach()
    return trainer.outcome()


def test_a_generated_loop_ends_as_in_one_process(world, start, monkeypatch):
    # A third rank's buckets wait for the end of the pass.
    monkeypatch.setattr("hvdlib.torch._optimizer.reducer.can_overlap", lambda _: world.rank < 2)
    endings = Counter()

    @seed(int(os.environ.get("TEST_SEED", "0")))
    @settings(
        max_examples=LOOPS,
        database=None,
        deadline=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    @given(loops(world.size))
    def check(loop):
        if not hvdlib.is_initialized():
            start()
        outcome = train(loop)
        # Every rank reaches the same result, so that all shrink a failure alike.
        outcomes = world.gather(outcome)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            hvdlib.shutdown()
            assert loop.may_raise, errors
            assert any(map(DOCUMENTED.search, errors)), errors
            endings["error"] += 1
            return
        reference = InOneProcess(loop)
        reference.run()
        assert len({tuple(map(bits, outcome)) for outcome in outcomes}) == 1
        expected = reference.outcome()
        torch.testing.assert_close(outcomes[0], expected, rtol=1e-9, atol=1e-9, equal_nan=True)
        endings["equal"] += 1

    check()
    assert endings["equal"] > 0.8 * LOOPS, endings
