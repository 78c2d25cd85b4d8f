import io
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_data_kit import TextDataModule
from lightning_data_kit.order.orders import listed, shuffled
from lightning_data_kit.text.bucketing import Budget, buckets_of, by_length, in_turn
from tests.helpers import flat


def padding(loader):
    return 1 - float(torch.cat([batch.mask.flatten() for batch in loader]).float().mean())


def steps(make, world_size, state=None, most=None):
    """Return the ids of each global batch up to the end of the epoch, and the state after them."""
    ranks = []
    for rank in range(world_size):
        module = make()
        if state:
            module.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
        loader = module.loader("train", rank=rank, world_size=world_size)
        ranks.append([batch.ids.tolist() for batch in islice(loader, most)])
    torch.save(module.state_dict(), file := io.BytesIO())
    return [sorted(flat(shares)) for shares in zip(*ranks, strict=True)], file.getvalue()


@given(
    st.lists(st.integers(1, 200), min_size=4), st.integers(200, 900), st.none() | st.integers(4, 9), st.integers(1, 4)
)
def test_a_budget_is_kept_and_gives_every_epoch_the_same_sizes(lengths, tokens, most, ranks):
    lengths, ids, budget = np.array(lengths), np.arange(len(lengths)), Budget(tokens, most, ranks)
    epochs = [by_length(shuffled(ids, key), buckets_of(lengths), budget, key) for key in range(3)]
    assert len({tuple(sorted(np.diff(epoch.edges))) for epoch in epochs}) == 1
    for epoch in [*epochs, in_turn(ids, lengths, budget)]:
        assert sorted(listed(epoch.order)) == ids.tolist()
        for batch in np.split(lengths[listed(epoch.order)], epoch.edges[1:-1]):
            fits = len(batch) * batch.max() <= tokens and len(batch) <= (most or len(ids))
            assert ranks <= len(batch) and (fits or len(batch) < 2 * ranks > 2)


@pytest.mark.parametrize("arguments", [{}, {"max_tokens": 2000}])
@pytest.mark.parametrize("longest", [40, 400])
def test_batches_have_little_padding_and_new_members_in_each_epoch(reviews, arguments, longest):
    module = TextDataModule(reviews(4000, longest), "text", "label", val=None, **arguments)
    loader = module.train_dataloader()
    first, second = ({frozenset(batch.ids.tolist()) for batch in loader} for _ in range(2))
    assert len(first) == len(second) == len(loader) and len(first & second) < len(first) / 10
    assert padding(loader) < 0.05
    widths = [batch.tokens.shape[1] for batch in loader]
    assert widths not in (sorted(widths), sorted(widths, reverse=True))


def test_the_order_never_changes():
    lengths = [3, 1, 2, 3, 1, 2, 1, 1, 3]
    for arguments, expected in [
        ({"batch_size": 3}, [[0, 8, 3], [1, 6, 4], [7, 2, 5]]),
        ({"max_tokens": 6}, [[2, 7, 4], [0, 5], [6, 1], [3, 8]]),
    ]:
        module = TextDataModule({"text": ["a " * length for length in lengths]}, val=None, seed=0, **arguments)
        assert [batch.ids.tolist() for batch in module.train_dataloader()] == expected


@pytest.mark.parametrize("arguments", [{"batch_size": 8}, {"max_tokens": 60}])
def test_only_training_and_validation_are_rearranged(reviews, arguments):
    data = reviews(400)
    module = TextDataModule(data, "text", "label", val=data, test=data, predict=data, shuffle=False, **arguments)
    for split in ("train", "test", "predict"):
        assert flat(batch.ids.tolist() for batch in module.loader(split)) == list(range(400))
    assert padding(module.val_dataloader()) < 0.05
    assert padding(TextDataModule(data, "text", "label", bucket=False).train_dataloader()) > 0.3


def test_a_sampler_of_the_users_keeps_its_order(reviews):
    module = TextDataModule(reviews(), "text", val=None, batch_size=4, sampler=torch.utils.data.SequentialSampler)
    assert flat(batch.ids.tolist() for batch in module.train_dataloader()) == list(range(60))


@pytest.mark.parametrize("size", [{"global_batch_size": 8}, {"max_tokens": 90}])
def test_other_ranks_go_on_with_the_same_steps(reviews, size):
    def make():
        return TextDataModule(reviews(200), "text", "label", **size)

    assert steps(make, 3, steps(make, 2, most=4)[1])[0] == steps(make, 1)[0][4:]


def test_resumes_at_other_sizes_and_ranks_finish_the_epoch_in_tight_batches(reviews):
    data, state, seen = reviews(1500, 30), None, []
    lengths = np.array([len(text.split()) for text in data["text"]])
    runs = [({"max_tokens": 200}, 2), ({"max_tokens": 500}, 3), ({"batch_size": 7}, 1), ({"batch_size": 5}, 3)]
    for size, ranks in [*runs, ({"max_tokens": 60}, 1), ({"max_tokens": 60}, 4)]:
        last = ranks == 4
        make = lambda size=size: TextDataModule(data, "text", val=None, **size)  # noqa: E731
        batches, state = steps(make, ranks, state, None if last else 5)
        cells = [len(batch) * lengths[batch].max() for batch in batches]
        assert lengths[flat(batches)].sum() > 0.9 * sum(cells)
        assert max(cells) <= max(size.get("max_tokens", 1000), ranks * 30)
        seen += flat(batches)
    assert sorted(seen) == list(range(1500))


def test_sst2_has_under_five_percent_padding(real_data):
    module = TextDataModule(real_data / "text/sst2/train.tsv", "text", "y", column_names=["text", "y"], batch_size=32)
    assert padding(module.train_dataloader()) < 0.05
