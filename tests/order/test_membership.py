"""The stored record of which split each sample was in."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_data_kit.order.hashing import keyed
from lightning_data_kit.order.membership import TRAINED, UNKNOWN, Membership

SAMPLES = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=1, max_size=30)


def recorded(samples):
    values, codes = np.array(samples).T
    return Membership.loads(Membership.of(keyed(0, values), codes.astype(np.int8), codes > 0).dumps())


@settings(derandomize=True, deadline=None)
@given(SAMPLES)
def test_unchanged_samples_get_their_own_splits_back_even_among_copies(samples):
    values, codes = np.array(samples).T
    assert np.maximum(recorded(samples).lookup(keyed(0, values)), TRAINED).tolist() == codes.tolist()


@settings(derandomize=True, deadline=None)
@given(SAMPLES, st.lists(st.integers(0, 15), max_size=40))
def test_no_copy_is_held_out_that_could_be_a_trained_one(samples, now):
    found = recorded(samples).lookup(keyed(0, now))
    for value in set(now):
        before, codes = [code for own, code in samples if own == value], found[np.array(now) == value]
        trained, held_out = before.count(TRAINED), (codes > TRAINED).sum()
        if trained == len(before):
            assert set(codes) == {UNKNOWN}
        elif trained:
            assert held_out == np.clip(len(codes) - trained, 0, len(before) - trained)
        else:
            assert held_out == len(codes)
