from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_data_kit import DataError
from lightning_data_kit.order.orders import Span, listed, permutation
from lightning_data_kit.order.plan import Batches, Plan


def sizes(plan):
    return np.diff(plan.edges(0, len(plan))).tolist()


def steps(plan, rank):
    share = plan.share(0, len(plan), rank)
    return [part.tolist() for part in np.split(share.ids, share.offsets[1:-1])]


@pytest.mark.parametrize(
    ("length", "size", "world", "expected"),
    [
        (10, 4, 1, [4, 4, 2]),
        (9, 4, 1, [4, 3, 2]),
        (8, 4, 1, [4, 4]),
        (3, 4, 1, [3]),
        (33, 8, 2, [8, 8, 8, 5, 4]),
        (5, 2, 2, [2, 3]),
        (9, 4, 4, [4, 5]),
        (5, 1, 2, [2, 3]),
    ],
)
def test_the_tail(length, size, world, expected):
    assert sizes(Plan(Span(0, length), size, world)) == expected


@settings(max_examples=400)
@given(st.integers(0, 300), st.integers(1, 40), st.integers(1, 17), st.integers(0, 5))
def test_every_plan_is_exact_and_level(extra, size, world, key):
    order = permutation(world + extra, key)
    plan = Plan(order, size, world)
    ranks = [steps(plan, rank) for rank in range(world)]
    assert all(len(own) == len(plan) and all(own) for own in ranks)
    edges = plan.edges(0, len(plan))
    for step, (start, stop) in enumerate(pairwise(edges)):
        assert [own[step] for own in ranks] == [order[start:stop][rank::world].tolist() for rank in range(world)]
        assert plan.share(step, step + 1, world - 1).ids.tolist() == ranks[-1][step]
    assert (edges[0], edges[-1]) == (0, len(order))
    alone = sizes(Plan(order, size))
    if min(alone) >= world:
        assert sizes(plan) == alone


@given(st.integers(0, 100), st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_a_plan_from_any_step_is_the_rest_of_the_plan(extra, size, world, drop_last):
    order = Span(0, world + extra)
    plan = Plan(order, size, world, drop_last=drop_last)
    for step, start in enumerate(plan.edges(0, len(plan))[:-1]):
        assert sizes(Plan(order, size, world, drop_last=drop_last, start=start)) == sizes(plan)[step:]


def test_drop_last_keeps_whole_batches_only():
    assert sizes(Plan(Span(0, 11), 4, drop_last=True)) == [4, 4]


def test_given_batches_are_kept_unless_too_short():
    batches = Batches(Span(0, 10), np.array([0, 1, 5, 9, 10]))
    assert sizes(Plan(batches, 99)) == [1, 4, 4, 1]
    assert sizes(Plan(batches, 99, 2)) == [5, 5]
    assert sizes(Plan(batches, 99, start=3)) == [2, 4, 1]


def test_fewer_samples_than_ranks_is_an_error():
    with pytest.raises(DataError, match="2 samples cannot be shared among 3 ranks"):
        Plan(Span(0, 2), 3, 3)


@pytest.mark.parametrize("length", [1, 2, 4096, 4097, 8192, 10_007, 65_537])
def test_a_permutation_holds_everything_once(length):
    assert np.array_equal(np.sort(listed(permutation(length, 7))), np.arange(length))


def test_a_long_permutation_is_well_mixed():
    length = 50_000
    order = listed(permutation(length, 1))
    cells = np.histogram2d(order[:-1], order[1:], bins=20)[0]
    expected = cells.mean()
    assert 300 < ((cells - expected) ** 2 / expected).sum() < 450  # chi-squared with 361 degrees of freedom
    assert abs(np.corrcoef(order, np.arange(length))[0, 1]) < 0.02
    assert (order == listed(permutation(length, 2))).sum() < 10
