import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_data_kit.order.orders import Span, listed, shuffled
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.order.runs import in_stretches, shuffled_in_runs


def order_of(length, run, size, key=1):
    return shuffled_in_runs(Span(0, length), np.arange(0, length, run), size, key)


@given(st.integers(1, 3000), st.integers(1, 60), st.integers(1, 900), st.integers(0, 2**64 - 1), st.integers(1, 3))
def test_holds_each_id_once(length, run, size, key, stride):
    ids = np.arange(0, length, stride)
    assert np.array_equal(np.sort(listed(shuffled_in_runs(ids, np.arange(0, length, run), size, key))), ids)


@given(st.integers(9, 500), st.integers(1, 40), st.integers(1, 9))
def test_evaluation_holds_each_id_once(length, size, world_size):
    assert sorted(listed(in_stretches(Span(0, length), size, world_size))) == list(range(length))


def test_each_rank_evaluates_one_stretch():
    plan = Plan(in_stretches(Span(0, 96), 12, 3), 12, 3)
    assert [plan.share(0, len(plan), rank).ids.tolist() for rank in range(3)] == np.arange(96).reshape(3, -1).tolist()


def test_order_is_pinned():
    assert listed(order_of(1000, 10, 4))[:8].tolist() == [497, 377, 819, 316, 739, 399, 14, 786]


@pytest.mark.parametrize("size", [16, 100, 256, 1000])
@pytest.mark.parametrize("world_size", [2, 3, 4, 8, 16])
def test_a_rank_takes_whole_runs(size, world_size):
    plan = Plan(order_of(100_000, 10, size), size, world_size)
    for rank in (0, world_size - 1):
        ids = plan.share(0, len(plan), rank).ids
        assert len(np.unique(ids // 10)) * 10 < 1.15 * len(ids)


@pytest.mark.parametrize("run", [4, 60, 1000])
def test_batches_mix_shards_of_one_class_each(run):
    def classes(order):
        return np.mean([len(set(batch)) for batch in listed(order)[: 390 * 256].reshape(-1, 256) // 1000])

    assert classes(order_of(100_000, run, 256)) > 0.9 * classes(shuffled(Span(0, 100_000), 1))


@pytest.mark.parametrize(("length", "run"), [(100_000, 1000), (100_000, 10), (2048, 100)])
def test_batch_mates_change(length, run):
    first, second = (np.argsort(listed(order_of(length, run, 32, key))) // 32 for key in (1, 2))
    _, together = np.unique(first * length + second, return_counts=True)
    assert (together * (together - 1)).sum() / (length * 31) < 0.03
