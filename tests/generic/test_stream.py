import copy
import functools
import io
import itertools
import os
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from lightning_data_kit import (
    BufferedShuffleDataset,
    DataError,
    DatasetDataModule,
    ResumeError,
    StreamDataModule,
    buffered_shuffle,
)
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import Model, Rows, flat, ids_of, quiet_trainer

Module = functools.partial(StreamDataModule, num_workers=0, buffer_size=8)


def row(index):
    return Rows(0)[index]


def rows(length=None):
    return lambda: map(row, itertools.count() if length is None else range(length))


def jitter(sample):
    return {**sample, "x": sample["x"] + random.random() + np.random.rand() + torch.rand(())}  # noqa: NPY002


def epoch_on(module, world_size, split="train", epoch=0):
    """Return the sorted ids of each global batch."""
    loaders = [module.loader(split, rank=rank, world_size=world_size) for rank in range(world_size)]
    shares = [loader.set_epoch(epoch) or ids_of(loader) for loader in loaders]
    return [sorted(flat(step)) for step in zip(*shares, strict=True)]


def graph():
    first, second = IterableWrapper(range(40)).shuffle().sharding_filter().fork(2)
    even, odd = first.zip(second).map(max).demux(2, lambda number: number % 2)
    pipe = even.mux(odd).map(row)
    next(iter(pipe))  # as people look at a sample first
    return pipe


class ShufflesItself(IterableDataset):
    """Its own iterator, which shuffles in place with a generator of its own, and closes when it is deleted."""

    def __init__(self):
        self.ids, self.rng, self.file = list(range(40)), np.random.default_rng(3), io.BytesIO()

    def __iter__(self):
        self.rng.shuffle(self.ids)
        self.left = iter(self.ids)
        return self

    def __next__(self):
        self.file.read()
        return row(next(self.left))

    def __del__(self):
        self.file.close()


def test_a_generator_of_unknown_length_keeps_the_contract():
    make = functools.partial(Module, rows(53), test=0.2, predict=rows(7), train_transforms=jitter)
    check_datamodule(make, world_sizes=(1, 2, 3))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(Module, graph(), key="id"),
        functools.partial(Module, ShufflesItself()),
        functools.partial(Module, [row(index) for index in range(27)], val=rows(7)),
        functools.partial(Module, rows(), steps_per_epoch=4, train_transforms=jitter),
        functools.partial(Module, lambda: (jitter(row(index)) for index in range(50)), val=None),
    ],
    ids=["datapipes", "stateful", "known length", "endless", "random"],
)
def test_other_streams_keep_the_contract(make):
    check_datamodule(make, world_sizes=())


@settings(max_examples=60)
@given(st.integers(4, 40), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_a_stream_is_cut_into_the_same_steps_as_a_dataset(length, size, world_size, drop_last):
    options = {"val": None, "shuffle": False, "global_batch_size": size, "drop_last": drop_last and length > 12}
    wanted = epoch_on(DatasetDataModule(Rows(length), num_workers=0, **options), world_size)
    assert epoch_on(Module(rows(length), **options), world_size) == wanted


def test_only_a_known_length_gives_len():
    known = IterableWrapper(range(10)).map(row)
    assert len(Module(known, val=None, batch_size=4).train_dataloader()) == 3
    assert len(Module(rows(), steps_per_epoch=5).train_dataloader()) == 5
    for module in (Module(rows(10), val=None), Module(known, val=0.3)):
        with pytest.raises(TypeError, match="unknown"):
            len(module.train_dataloader())


@pytest.mark.parametrize(("claimed", "message"), [(19, "gives more"), (21, "gives 20")])
def test_a_wrong_length_is_an_error(claimed, message):
    class Claims(IterableDataset):
        def __len__(self):
            return claimed

        def __iter__(self):
            return rows(20)()

    with pytest.raises(DataError, match=f"says that it has {claimed} samples, but {message}"):
        list(Module(Claims(), val=None, batch_size=4).train_dataloader())


def test_a_dataset_that_shards_itself_among_workers_loses_nothing():
    class ByWorker(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return map(row, range(info.id, 30, info.num_workers) if info else range(30))

    loader = Module(ByWorker(), val=None, batch_size=4, num_workers=2).train_dataloader()
    assert sorted(flat(ids_of(loader))) == list(range(30))


def test_a_hugging_face_stream_is_told_its_epoch():
    import datasets  # here, or every rank that these tests start would import it

    data = datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=4)
    module = Module(data, val=None, shuffle=False, global_batch_size=4)
    first, second = epoch_on(module, 2), epoch_on(module, 2, epoch=1)
    assert first != second
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(40))


def test_fractions_follow_the_key_alone():
    def backwards():
        return map(row, range(999, -1, -1))

    forwards, other = (Module(data, key=lambda s: s["id"] // 10, test=0.1) for data in (rows(1000), backwards))
    parts = {split: {s["id"] for s in forwards.datapipe(split)} for split in ("train", "val", "test")}
    assert parts == {split: set(flat(ids_of(other.loader(split)))) for split in parts}
    assert sum(len({index // 10 for index in ids}) for ids in parts.values()) == 100
    assert 100 <= len(parts["val"]) <= 300


def test_random_samples_cannot_be_their_own_keys():
    with pytest.raises(DataError, match=r"change with the seed.*key="):
        list(Module(lambda: (jitter(row(index)) for index in range(50))).train_dataloader())


def test_noise_from_a_streams_own_generator_cannot_move_samples_between_splits():
    rng = np.random.default_rng(0)
    with pytest.raises(DataError, match=r"change with the seed.*key="):
        list(Module(lambda: (index + rng.random() for index in range(50))).train_dataloader())


def test_a_stream_that_only_shuffles_needs_no_key():
    module = Module(lambda: map(row, random.sample(range(50), 50)))
    held_out = flat(ids_of(module.val_dataloader()))
    for _ in range(2):
        assert sorted(held_out + flat(ids_of(module.train_dataloader()))) == list(range(50))


def test_an_object_without_values_is_no_key():
    with pytest.raises(DataError, match=r"object has no value to hash.*key must be"):
        Module(lambda: ((object(), index % 9) for index in range(50))).indices("val")


@pytest.mark.parametrize("rng", [np.random.Generator(np.random.Philox(1)), random.Random(1), np.random.RandomState(1)])
def test_a_generator_that_outlives_a_pass_does_not_spoil_a_resume(rng):
    def stream():
        return map(row, sorted(range(40), key=lambda _: rng.random()))

    make, before = functools.partial(Module, stream, val=None, shuffle=False), copy.deepcopy(rng)
    loader = make().train_dataloader()
    first, second = ids_of(loader), ids_of(loader)
    assert first != second
    assert epoch_on(make(), 1, epoch=1) == list(map(sorted, second))
    assert rng.random() == before.random()


@pytest.mark.parametrize("slots", [1, 2, 7])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_stream_may_reuse_its_buffers(zeros, slots):
    def stream():
        block, sample = zeros((slots, 1)), {}
        for index in range(20):
            block[index % slots] = index
            sample["id"] = block[index % slots]
            yield sample

    batches = Module(stream, val=None).train_dataloader()
    assert sorted(flat(batch["id"].flatten().tolist() for batch in batches)) == list(range(20))


@pytest.mark.parametrize("copy_samples", [True, False])
def test_a_transform_that_works_in_place_leaves_a_stream_in_memory_alone(copy_samples):
    data = [torch.zeros(2) for _ in range(9)]
    module = Module(data, val=None, copy_samples=copy_samples, train_transforms=lambda x: x.add_(1))
    assert torch.cat(list(module.train_dataloader())).sum() == 18
    assert not torch.stack(data).any()


def test_copy_samples_can_be_turned_off_between_epochs():
    data = [torch.zeros(2)]
    module = Module(data, val=None, collate_fn=list)
    assert next(iter(module.train_dataloader()))[0] is not data[0]
    module.copy_samples = False
    assert next(iter(module.train_dataloader()))[0] is data[0]


@settings(max_examples=40)
@given(st.integers(1, 700), st.integers(1, 9), st.booleans())
def test_jobs_of_many_steps_give_the_same_batches_as_single_ones(length, size, drop_last):
    make = functools.partial(Module, rows(length), val=None, batch_size=size, drop_last=drop_last and length > 9)
    assert ids_of(make().train_dataloader()) == ids_of(make(train_transforms=jitter).train_dataloader())


class KeepsItsFile(IterableDataset):
    def __init__(self, rewinds):
        self.file, self.rewinds = io.StringIO("".join(f"{number}\n" for number in range(3000))), rewinds

    def __iter__(self):
        if self.rewinds:
            self.file.seek(0)
        return (row(int(line)) for line in self.file)


def test_a_stream_that_keeps_its_file_open_is_whole_or_refused():
    with pytest.raises(DataError, match="does not start from its beginning"):
        list(Module(KeepsItsFile(rewinds=False), val=None).train_dataloader())
    module = Module(KeepsItsFile(rewinds=True), val=None)
    assert sorted(flat(ids_of(module.state_dict() and batch for batch in module.train_dataloader()))) == [*range(3000)]
    module = Module(KeepsItsFile(rewinds=True))
    with pytest.raises(DataError, match=r"overlap.*'file'"):
        [list(module.val_dataloader()) for _ in module.train_dataloader()]


def test_a_stream_that_seeds_itself_keeps_its_own_draws():
    def seeded():
        random.seed(5)
        return ({"id": random.getrandbits(30)} for _ in range(100))

    assert flat(ids_of(Module(seeded, val=None, shuffle=False).train_dataloader())) == [s["id"] for s in seeded()]


def test_endless_epochs_go_on_where_the_last_stopped_without_reading_again():
    starts = []
    module = Module(lambda: starts.append(1) or rows()(), val=None, shuffle=False, steps_per_epoch=3, batch_size=2)
    module.state_dict()
    starts.clear()
    assert [flat(ids_of(module.train_dataloader())) for _ in range(3)] == np.arange(18).reshape(3, 6).tolist()
    assert len(starts) == 1


def test_a_stream_that_ends_starts_again_in_a_new_order():
    loader = Module(rows(10), val=None, steps_per_epoch=4, batch_size=5).train_dataloader()
    ids = flat(ids_of(loader))
    assert sorted(ids[:10]) == sorted(ids[10:]) == list(range(10))
    assert ids[:10] != ids[10:]


@pytest.mark.parametrize("taken", [4, 6])
def test_an_endless_run_resumes_at_another_batch_size(taken):
    make = functools.partial(Module, rows(), val=None, shuffle=False, steps_per_epoch=3)
    first = make(batch_size=2)
    loader = first.train_dataloader()
    seen = ids_of(itertools.islice(itertools.chain(loader, loader), taken))
    for size in (4, 3):
        resumed = make(batch_size=size)
        resumed.load_state_dict(first.state_dict())
        seen += ids_of(resumed.train_dataloader()) + ids_of(resumed.train_dataloader())
        first = resumed
    assert flat(seen) == list(range(len(flat(seen))))


class SavesEveryStep(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(self.folder / f"{trainer.global_step}.ckpt")


class AsksForSteps(Model):
    def configure_optimizers(self):
        self.trainer.estimated_stepping_batches  # noqa: B018
        return super().configure_optimizers()


@pytest.mark.parametrize("model_class", [Model, AsksForSteps])
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}], ids=["unknown length", "steps_per_epoch"])
def test_a_trainer_resumes_from_every_step_without_transforming_what_it_skips(tmp_path, model_class, options):
    transformed = []

    def note(sample):
        transformed.append(sample["id"])
        return jitter(sample)

    make = functools.partial(Module, rows(13), val=rows(3), batch_size=4, train_transforms=note, **options)
    whole = model_class()
    quiet_trainer(max_epochs=3, callbacks=[SavesEveryStep(tmp_path)]).fit(whole, datamodule=make())
    for step in range(1, len(whole.trained)):
        transformed.clear()
        resumed = model_class()
        quiet_trainer(max_epochs=3).fit(resumed, datamodule=make(), ckpt_path=tmp_path / f"{step}.ckpt")
        assert resumed.trained == whole.trained[step:]
        assert torch.equal(resumed.weight, whole.weight)
        assert transformed == flat(ids for _, ids in resumed.trained)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buffer_size": 9}, "buffer_size: saved 8, now 9"),
        ({"val": 0.3}, "val: saved 0.2"),
        ({"data": graph()}, "data"),
    ],
)
def test_resuming_into_another_order_is_refused(change, message):
    first, second = (Module(**{"data": rows(40), "key": "id", "batch_size": 4, **extra}) for extra in ({}, change))
    next(iter(first.train_dataloader()))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match=message):
        next(iter(second.train_dataloader()))


def test_validation_in_the_middle_of_an_epoch_does_not_disturb_a_datapipe():
    model, module = Model(), Module(IterableWrapper(range(200)).shuffle().map(row), batch_size=8)
    trainer = quiet_trainer(max_epochs=1, val_check_interval=5, num_sanity_val_steps=2)
    trainer.fit(model, datamodule=module)
    assert sorted([*flat(ids for _, ids in model.trained), *set(model.evaluated)]) == list(range(200))
    assert trainer.callback_metrics["mean_id"] == pytest.approx(np.mean(list(set(model.evaluated))))


def own_rows(lengths):
    def read():
        rank = int(os.environ["RANK"])
        return map(row, range(sum(lengths[:rank]), sum(lengths[: rank + 1])))

    return read


def fit_on_ranks(make, **fit):
    model = Model()
    trainer = quiet_trainer(max_epochs=2, devices=2, strategy="ddp", **fit.pop("trainer", {}))
    trainer.fit(model, datamodule=make(), **fit)
    return model.trained, model.evaluated


def test_ranks_with_unequal_shards_end_together_lose_nothing_and_resume(tmp_path):
    def make():
        workers = int(os.environ["RANK"]) % 2 + 1
        return Module(own_rows([60, 29]), val=own_rows([0, 7]), sharded=True, batch_size=3, num_workers=workers)

    def run():
        whole = fit_on_ranks(make, trainer={"callbacks": [SavesEveryStep(tmp_path)]})
        return whole, [fit_on_ranks(make, ckpt_path=tmp_path / f"{step}.ckpt")[0] for step in (2, 12)]

    results = run_ranks(run, 2, timeout=100)
    for epoch in range(2):
        ids = [ids for (trained, _), _ in results for number, ids in trained if number == epoch]
        assert sorted(flat(ids)) == list(range(89))
    assert sorted(flat(evaluated for (_, evaluated), _ in results)) == sorted([*range(7)] * 2)
    for (trained, _), resumed in results:
        assert resumed == [trained[2:], trained[12:]]


def test_sharded_streams_are_exact_and_level_for_any_lengths():
    rng = random.Random(0)
    cases = [
        ([rng.choice([0, 1, 5, 17, 40]) for _ in range(2)] + [rng.randint(3, 40)], rng.randint(1, 8)) for _ in range(15)
    ]

    def run():
        dist.init_process_group("gloo")
        modules = [Module(own_rows(n), val=None, sharded=True, global_batch_size=size) for n, size in cases]
        modules.append(Module(IterableWrapper(range(50)).shuffle().sharding_filter().map(row), val=None, sharded=True))
        modules.append(Module(own_rows([9, 9, 9]), val=None, sharded=True, steps_per_epoch=3, batch_size=3))
        return [ids_of(module.train_dataloader()) for module in modules]

    totals = [*(sum(lengths) for lengths, _ in cases), 50, 27]
    for total, ranks in zip(totals, zip(*run_ranks(run, 3, timeout=100), strict=True), strict=True):
        assert len({len(steps) for steps in ranks}) == 1
        assert all(flat(ranks))
        assert sorted(flat(flat(ranks))) == list(range(total))


def test_ranks_must_agree_with_what_sharded_says():
    def run():
        with pytest.raises(DataError, match="pass sharded=True"):
            fit_on_ranks(lambda: Module(own_rows([20, 20])))
        with pytest.raises(DataError, match="leave sharded out"):
            fit_on_ranks(lambda: Module(rows(20), sharded=True))

    run_ranks(run, 2, timeout=100)


def failing():
    yield from rows(40)()
    raise OSError("lost https://user:secret@host/x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": rows(5)()}, "only once"),
        ({"data": "shard.tar"}, "not a stream"),
        ({"data": rows(0)}, "has 0 samples"),
        ({"data": rows(0), "steps_per_epoch": 2}, "no training samples"),
        ({"data": failing}, r"failed at sample 40: OSError: lost (?!.*secret)"),
        ({"data": lambda: (iter([n]) if n else (x for x in "") for n in range(5)), "num_workers": 1}, "cannot be sent"),
        ({"key": "name", "val": 0.5}, "key='name' fails on sample 0"),
        ({"stratify": True}, "stratify needs random access"),
        ({"val": [1, 2]}, "val as a list of ids needs"),
        ({"on_error": "skip"}, "on_error='skip' needs"),
        ({"buffer_size": 0}, "buffer_size=0"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(DataError, match=message):
        list(Module(**{"data": rows(20), "val": None, **arguments}).train_dataloader())


@given(st.integers(0, 60), st.integers(1, 70), st.integers(0, 99))
def test_the_buffered_shuffle_yields_each_sample_once_and_none_before_it_is_read(length, size, seed):
    order = list(buffered_shuffle(range(length), size, seed))
    assert sorted(order) == list(range(length))
    assert all(sample < position + size for position, sample in enumerate(order))


def test_the_buffered_shuffle_never_changes():
    assert list(buffered_shuffle(range(10), 4, seed=1)) == [0, 2, 4, 5, 3, 7, 6, 9, 1, 8]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_shuffled_dataset_has_a_new_order_each_epoch(num_workers):
    def two_epochs():
        dataset, generator = BufferedShuffleDataset(range(30), 10), torch.Generator().manual_seed(0)
        loader = DataLoader(dataset, batch_size=None, num_workers=num_workers, generator=generator)
        return list(loader), list(loader)

    first, second = two_epochs()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))
    assert two_epochs() == (first, second)


def test_a_sharded_stream_does_not_resume_mid_epoch_at_another_batch_size():
    first, second = (Module(rows(40), val=None, sharded=True, batch_size=size) for size in (4, 5))
    next(iter(first.train_dataloader()))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match="another order"):
        next(iter(second.train_dataloader()))


@pytest.mark.parametrize("copy_samples", [True, False])
def test_a_stream_that_is_its_own_iterator_is_rewound_once_an_epoch(copy_samples):
    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.numbers = iter(range(40))
            return self

        def __next__(self):
            return next(self.numbers)

    module = StreamDataModule(Counting(), val=None, shuffle=False, batch_size=20, copy_samples=copy_samples)
    assert torch.cat(list(itertools.islice(module.train_dataloader(), 3))).tolist() == list(range(40))


def test_overfitting_repeats_the_first_steps_of_an_endless_stream():
    class Noting(Model):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(str(batch))

    seen = []
    module = Module(rows(), val=None, batch_size=3, steps_per_epoch=8)
    quiet_trainer(overfit_batches=2, max_epochs=3).fit(Noting(), module)
    assert seen[0] != seen[1] and seen == seen[:2] * 3
