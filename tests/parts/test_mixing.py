"""Corpora as parts, plain batches with ``parts``, remote shards, and parts that change during a run."""

import copy
import functools
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.utils import send_to_device
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import TensorDataset, default_collate
from torchvision.transforms import v2

import lightning_data_kit as ldk
from lightning_data_kit import Part
from lightning_data_kit.storage.shards import Shards
from lightning_data_kit.testing import check_datamodule
from tests import kinds
from tests.helpers import quiet_trainer
from tests.parts import data
from tests.parts.test_samples import frame
from tests.servers import s3_server


@pytest.fixture
def corpora(tmp_path):
    for name, count in (("a", 401), ("b", 81)):
        (tmp_path / f"{name}.txt").write_text(" ".join(f"{name}{number}" for number in range(count)))
    return [Part(tmp_path / f"{name}.txt", weight=1) for name in "ab"]


def language_model(parts, **arguments):
    return ldk.LanguageModelDataModule(parts, 4, eos_token=None, **arguments)


def test_corpora_are_mixed_by_weight_with_one_vocabulary(corpora):
    dm = language_model(corpora, batch_size=200)
    (batch,) = dm.train_dataloader()
    assert batch.parts.bincount().tolist() == [48, 48]
    assert dm.indices("val").tolist() == [*range(80, 100), *range(116, 120)]
    for index, part, targets in zip(batch.ids.tolist(), batch.parts.tolist(), batch.targets, strict=True):
        first = 4 * (index - 100 * part) + 1
        assert dm.vocab.decode(targets) == [f"{'ab'[part]}{number}" for number in range(first, first + 4)]
    assert "b64" in dm.vocab and "b65" not in dm.vocab and "a321" not in dm.vocab


def test_corpora_keep_the_contract_and_are_checked_against_each_other(corpora):
    check_datamodule(functools.partial(language_model, [Part(part.data) for part in corpora]), world_sizes=())
    words = np.random.default_rng(0).integers(2000, size=8000).astype(str)
    corpora[0].data.write_text(" ".join(words))
    corpora[1].data.write_text(" ".join(words[::-1]))
    assert not language_model(corpora).check().findings
    corpora[1].data.write_text(" ".join(words[:4000]))
    assert language_model(corpora).check().findings


class Noting(kinds.Watcher):
    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight.square()

    def validation_step(self, batch):
        pass


@pytest.mark.parametrize("form", ["tuple", "dict"])
def test_a_datasets_batches_know_their_parts_in_any_precision(form):
    sets = [TensorDataset(torch.arange(first, first + 10.0), torch.zeros(10)) for first in (0, 100)]
    sets = sets if form == "tuple" else [[{"x": x} for x, _ in each] for each in sets]
    dm = ldk.DatasetDataModule(list(map(Part, sets)), batch_size=4, num_workers=0, batch_transforms=lambda it: it)
    quiet_trainer(max_epochs=1, precision="64-true").fit(model := Noting(), dm)
    assert len(model.seen) == 4
    for batch in model.seen:
        x = next(iter(batch)) if form == "tuple" else dict(**batch)["x"]
        assert x.dtype == torch.float64 and x.tolist() == (batch.ids + 90 * batch.parts).tolist()


def of_form(form):
    sets = [
        [{"x": torch.full((1, 2, 2), first + at), "y": at} for at in map(float, range(10))] for first in (0.0, 100.0)
    ]

    class Collating(ldk.DatasetDataModule):
        def collate(self, samples):
            batch = default_collate(samples)
            return batch if form is dict else form(batch.values())

    return Collating(list(map(Part, sets)), batch_size=4, num_workers=0)


@pytest.mark.parametrize("form", [list, tuple, dict])
def test_a_batch_of_parts_is_still_a_list_tuple_or_dict(form):
    batch, key = of_form(form).batch_at(0, 0), "x" if form is dict else 0
    assert isinstance(batch, form) and extract_batch_size(batch) == 4
    torch.testing.assert_close(v2.Normalize([1.0], [1.0])(batch)[key], batch[key] - 1)
    for same in (copy.copy(batch), pickle.loads(pickle.dumps(batch)), send_to_device(batch, "cpu")):
        assert isinstance(same, form) and same.parts.equal(batch.parts)
    moved = move_data_to_device(batch, "meta")
    assert isinstance(moved, form) and moved[key].is_meta and moved.parts.is_meta


def test_members_batches_know_their_parts_in_any_precision():
    dm = ldk.CombinedDataModule({"a": of_form(list), "b": of_form(dict)})
    quiet_trainer(max_steps=2, precision="bf16-true", limit_val_batches=0).fit(model := Noting(), dm)
    assert len(model.seen) == 2
    for step in model.seen:
        for batch, x in ((step["a"], step["a"][0]), (step["b"], step["b"]["x"])):
            assert x.dtype == torch.bfloat16 and (x[:, 0, 0, 0] >= 100).tolist() == batch.parts.bool().tolist()


def weighted(*weights):
    return [Part(range(100 * at, 100 * at + (23, 9, 7)[at]), weight=weight) for at, weight in enumerate(weights)]


def assert_whole_passes(drawn):
    for at, size in enumerate((23, 9, 7)):
        line = [value for value in drawn if value // 100 == at]
        assert all(len(set(each := line[start : start + size])) == len(each) for start in range(0, len(line), size))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_part_goes_on_where_it_stopped_when_weights_change(hook, tmp_path):
    def reweigh(self):
        if (epoch := self.current_epoch + hook.endswith("end")) in (1, 3):
            self.trainer.datamodule.data = weighted(1, epoch + 1)

    def fit(parts, steps, ckpt_path=None):
        model, trainer = type("Model", (Noting,), {hook: reweigh})(), quiet_trainer(max_steps=steps)
        trainer.fit(model, ldk.DataModule(parts, val=None, batch_size=40, num_workers=0), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return torch.cat(model.seen).tolist()

    drawn = fit(weighted(1, 1), 5)
    assert [sum(value < 100 for value in drawn[start : start + 32]) for start in (0, 32, 96)] == [16, 11, 6]
    assert_whole_passes(drawn + fit(weighted(2, 1, 1), 9, tmp_path / "last.ckpt"))


def tables(*frames, state=None, **arguments):
    dm = ldk.TabularDataModule(list(map(Part, frames)), target="y", drop=["words"], **arguments)
    if state:
        dm.load_state_dict(state)
    return dm


def held_out(dm):
    return set(pd.concat([part.data for part in dm.data]).words.iloc[dm.indices("val")])


def test_unnamed_parts_that_are_reordered_and_grow_keep_their_held_out_rows():
    first = tables(frame(30, 0, "ny"), frame(30, 100, "ny"))
    assert held_out(tables(frame(40, 100, "ny"), frame(40, 0, "ny"), state=first.state_dict())) == held_out(first)


@pytest.mark.parametrize("arguments", [{}, {"stratify": True}, {"folds": 3}])
def test_trained_rows_that_move_to_a_new_part_are_not_held_out(arguments):
    rows, other = frame(60, 0, "ny"), frame(30, 100, "ny")
    first = tables(rows, other, **arguments)
    moved = rows.index.isin(first.indices("train")[:20])
    state = first.state_dict()
    for _ in range(2):
        dm = tables(rows[~moved], other, rows[moved], state=state, **arguments)
        assert held_out(dm) == held_out(first)
        with pytest.warns(match="All of the part 'part 2' goes to training"):
            next(iter(dm.train_dataloader()))
        state = dm.state_dict()


def test_remote_shards_in_parts_are_read_ahead(tmp_path, monkeypatch):
    for value in (1, 2):
        data.mask_shards(tmp_path / "bucket" / str(value), value, first=100 * value)
    folders, readers, read = data.mask_folders(tmp_path / "own", 3), [], Shards.read

    def noted(*arguments):
        readers.append(threading.current_thread())
        return read(*arguments)

    with s3_server(tmp_path / "bucket") as options:
        parts = [Part("s3://bucket/1", weight=1), Part(*folders, weight=1), Part("s3://bucket/2", weight=2)]
        dm = ldk.SegmentationDataModule(parts, storage_options=options, batch_size=3, num_workers=0, cache=False)
        loaders = dm.train_dataloader(), dm.val_dataloader()
        assert all(loader.assembler for loader in loaders)
        monkeypatch.setattr(Shards, "read", noted)
        for batch in (batch for loader in loaders for batch in loader):
            assert batch.masks[:, 0, 0].tolist() == [(1, 3, 2)[part] for part in batch.parts]
    assert threading.current_thread() not in readers


def test_an_overlap_names_its_set(tmp_path):
    table, images = data.csv_boxes(tmp_path)
    dm = ldk.DetectionDataModule(table, images, val_sets={"night": pd.read_csv(table)[:3]})
    dm.setup("fit")
    with pytest.raises(ldk.DataError, match=r"files of val_sets\['night'\]="):
        dm.val_dataloader()


def test_a_checkpoint_of_parts_asks_for_parts():
    rows = frame(30, 0, "ny")
    first = tables(rows, frame(30, 100, "ny"))
    assert held_out(left := tables(rows, state=first.state_dict())) < held_out(first)
    assert "part 'part 1' is gone" in str(left)
    (alone := ldk.TabularDataModule(rows, target="y", drop=["words"])).load_state_dict(first.state_dict())
    with pytest.raises(ldk.ResumeError, match="must stay a list of Parts"):
        list(alone.val_dataloader())


def test_an_epoch_under_changed_weights_resumes_in_its_middle(tmp_path):
    class Reweighing(Noting):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.datamodule.data = [Part(list(it.data), weight=3 - it.weight) for it in weighted(1, 2)]

    def fit(steps, ckpt_path=None):
        model, trainer = Reweighing(), quiet_trainer(max_steps=steps)
        parts = [Part(list(it.data), weight=it.weight) for it in weighted(1, 2)]
        dm = ldk.DataModule(parts, val=None, batch_size=8, num_workers=0)
        if ckpt_path:  # a checkpoint holds no samples, so it cannot set these parts again
            dm.data = [Part(it.data, weight=3 - it.weight) for it in parts]
        trainer.fit(model, dm, ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return torch.cat(model.seen).tolist()

    assert fit(12) == fit(6) + fit(12, tmp_path / "last.ckpt")
