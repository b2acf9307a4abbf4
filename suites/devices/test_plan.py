"""The pure function that gives each rank a GPU, against a search of all possibilities."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdlib._devices.choice import assign

pytestmark = pytest.mark.ranks(1)


def loads(plan):
    return sorted(Counter(filter(None, plan)).values(), reverse=True)


@settings(deadline=None, max_examples=200)
@given(st.lists(st.lists(st.sampled_from("abcd"), unique=True), max_size=6))
def test_no_plan_spreads_the_ranks_better(views):
    plan = assign(views)
    assert all(gpu in (view or [None]) for gpu, view in zip(plan, views, strict=True))
    assert loads(plan) == min(map(loads, itertools.product(*(view or [None] for view in views))))


def test_equal_lists_give_the_local_rank_modulo_the_count():
    hosts = [[f"{host}/{n}" for n in range(8)] for host in range(100)]
    plan = assign([hosts[rank % 100] for rank in range(2000)])
    assert plan == [hosts[rank % 100][rank // 100 % 8] for rank in range(2000)]
