"""What a checkpoint held out stays held out, whatever happens to the data."""

import json
import logging
import pickle
import shutil
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from torch.utils.data import TensorDataset

import lightning_data_kit as ldk
from lightning_data_kit import ResumeError
from lightning_data_kit.engine.selection import held_out
from lightning_data_kit.images import shards as image_shards
from lightning_data_kit.vision import identities
from tests.helpers import Rows, quiet_trainer

SPLITS = ("train", "val", "test")


def saved(module):
    return json.loads(json.dumps(module.state_dict()))


def restored(module, state):
    module.load_state_dict(state)
    return module


def members(module, keys):
    return {split: {keys[index] for index in module.indices(split)} for split in SPLITS}


def assert_kept(before, after):
    """The held-out samples that are left are the held-out splits, and all others are trained on."""
    left = set().union(*after.values())
    assert (after["val"], after["test"]) == (before["val"] & left, before["test"] & left)
    assert after["val"] and after["test"]


def table(rows=300, start=0):
    rng, numbers = np.random.default_rng(start), np.arange(start, start + rows)
    cells = {
        "size": rng.normal(size=rows),
        "kind": rng.choice(["a", "b", "NA"], rows),
        "y": rng.choice(["n", "y"], rows),
    }
    return pd.DataFrame({"key": numbers, "patient": numbers % 40, "day": numbers // 3, **cells})


def tabular(frame, **arguments):
    return ldk.TabularDataModule(frame, "y", **{"test": 0.1, "drop": ["key"], "num_workers": 0, **arguments})


def rows_of(module, frame):
    return members(module, frame["key"].tolist())


CHANGES = {
    "deleted": lambda frame: frame.drop(5),
    "sorted": lambda frame: frame.sort_values("size"),
    "grown": lambda frame: pd.concat([table(50, 1000), frame]),
    "columns moved and added": lambda frame: frame[frame.columns[::-1]].assign(note="x").iloc[::-1],
    "a column made text": lambda frame: pd.concat([table(1, 1000).assign(key="x7"), frame]),
}


class Scorer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.ids = torch.nn.Parameter(torch.ones(())), {split: [] for split in SPLITS}

    def training_step(self, batch):
        self.ids["train"] += batch.ids.tolist()
        return self.weight.square()

    def validation_step(self, batch):
        self.ids["val"] += batch.ids.tolist()

    def test_step(self, batch):
        self.ids["test"] += batch.ids.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_trainer_scores_and_resumes_on_changed_rows(tmp_path, caplog):
    def run(frame, epochs, path):
        frame.to_csv(tmp_path / "t.csv", index=False)
        model, trainer = Scorer(), quiet_trainer(max_epochs=epochs)
        trainer.fit(model, tabular(tmp_path / "t.csv"), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        quiet_trainer().test(model, tabular(tmp_path / "t.csv"), ckpt_path=tmp_path / f"{epochs}.ckpt", verbose=False)
        return {split: set(frame["key"].iloc[ids]) for split, ids in model.ids.items()}

    first = run(table(), 1, None)
    with caplog.at_level(logging.INFO):
        second = run(pd.concat([table(20, 1000), table().drop(list(first["test"])[:2])]), 2, tmp_path / "1.ckpt")
    assert_kept(first, second)
    assert "train 230 (was 210), val 60 (was 60), test 28 (was 30)" in caplog.text
    assert run(table(), 3, tmp_path / "2.ckpt")["test"] == second["test"]
    torch.load(tmp_path / "3.ckpt", weights_only=True)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("arguments", [{}, {"stratify": True}, {"folds": 4, "fold": 1}, {"val": list(range(9, 40))}])
def test_rows(tmp_path, change, arguments):
    table().to_csv(tmp_path / "a.csv", index=False)
    first, frame = tabular(tmp_path / "a.csv", **arguments), CHANGES[change](pd.read_csv(tmp_path / "a.csv"))
    frame.to_csv(tmp_path / "b.csv", index=False, sep=";")
    second = restored(tabular(tmp_path / "b.csv", **arguments), saved(first))
    assert_kept(rows_of(first, table()), rows_of(second, frame))


def test_an_edited_row_is_trained_on_and_is_not_held_out_when_the_edit_is_undone():
    first, frame = tabular(table()), table()
    frame.loc[row := first.indices("test")[0], "size"] = 9.5
    second = restored(tabular(frame), saved(first))
    assert row in second.indices("train")
    assert row in restored(tabular(table()), saved(second)).indices("train")


def test_new_rows_of_a_held_out_group_join_it():
    first, frame = tabular(table(), group_by="patient"), pd.concat([table(90, 1000), table()], ignore_index=True)
    frame.loc[:9, "patient"] = 99
    second = restored(tabular(frame, group_by="patient"), saved(first))
    before = members(first, table()["patient"].tolist())
    assert members(second, frame["patient"].tolist()) == before | {"train": before["train"] | {99}}


def test_renumbered_groups_are_refused():
    state = saved(tabular(table(), group_by="patient"))
    module = restored(tabular(table().assign(patient=lambda it: 39 - it["patient"]), group_by="patient"), state)
    with pytest.raises(ResumeError, match=r"was trained on sample .*, which its group now holds out"):
        module.indices("val")


def test_a_split_column_holds_out_new_rows_but_not_trained_ones():
    def marked(frame, test):
        return tabular(frame.assign(part=np.where(test(frame["key"]), "test", "train")), split_column="part", test=None)

    first, frame = marked(table(), lambda key: key < 30), pd.concat([table(20, 1000), table()])
    second = restored(marked(frame, lambda key: (key < 30) | (key > 1009)), saved(first))
    assert rows_of(second, frame)["test"] == {*range(30), *range(1010, 1020)}
    assert rows_of(second, frame)["val"] == rows_of(first, table())["val"]
    with pytest.raises(ResumeError, match="which column 'part' now holds out"):
        restored(marked(table(), lambda key: key < 60), saved(first)).indices("test")


def test_a_time_split_takes_earlier_rows_and_refuses_later_ones():
    first = tabular(table(start=90), order_by="day")
    frame = pd.concat([table(start=90), table(90)])
    assert_kept(rows_of(first, table(start=90)), rows_of(restored(tabular(frame, order_by="day"), saved(first)), frame))
    later = restored(tabular(pd.concat([frame, table(3, 999)]), order_by="day"), saved(first))
    with pytest.raises(ResumeError, match=r"3 new or edited samples.*no earlier than the held-out"):
        list(later.train_dataloader())


@pytest.mark.parametrize(
    ("frame", "arguments", "message"),
    [
        (table().drop(5), {"split_seed": 1}, "split_seed: saved 0, now 1"),
        (table().drop(columns="day"), {}, "column 'day' is gone"),
        (table(start=1000), {}, "none of its held-out samples is left as it was"),
    ],
)
def test_what_cannot_be_followed_is_refused_and_never_saved_as_followed(frame, arguments, message):
    state = saved(tabular(table()))
    for _ in range(2):
        module = restored(tabular(frame, **arguments), state)
        with pytest.raises(ResumeError, match=message):
            module.indices("test")
        state = saved(module)


def test_very_large_data_has_no_record_and_names_a_way_on_that_works(monkeypatch):
    monkeypatch.setattr(held_out, "MOST_HELD_OUT", 10)
    state = saved(tabular(table()))
    assert len(restored(tabular(table()), state).indices("test")) == 30
    with pytest.raises(ResumeError, match=r"too many.*(?s:.*)separate data, as lists of ids, or as None"):
        restored(tabular(table().drop(5)), state).indices("test")
    assert len(restored(tabular(table().drop(5), val=[1, 2], test=table(9, 500)), state).indices("train")) == 297


def test_format_1_refuses_changed_data():
    state = json.loads(Path(__file__).with_name("state-v1.json").read_text())
    with pytest.raises(ResumeError, match="format 1 does not record"):
        restored(ldk.DataModule(Rows(31)), state).indices("val")


def test_the_record_is_small_and_made_once():
    module = tabular(table(20_000))
    assert len(pickle.dumps(module.state_dict()["held_out"])) < 8.5 * 6000
    assert module.state_dict()["held_out"] is module.state_dict()["held_out"]


def test_texts():
    def make(frame):
        return ldk.TextDataModule(frame.assign(text="word " + frame["key"].astype(str)), "text", "y", test=0.1)

    frame = pd.concat([table(9, 1000), table().drop(3)]).sort_values("size")
    assert_kept(rows_of(make(table()), table()), rows_of(restored(make(frame), saved(make(table()))), frame))


@pytest.mark.parametrize(("before", "after", "length"), [(0, 90, 8), (37, 0, 8), (0, 0, 5), (0, 0, 21)])
def test_a_language_model_keeps_its_passages(tmp_path, before, after, length):
    def make(numbers, length):
        (path := tmp_path / f"{len(numbers)}.txt").write_text(" ".join(f"w{number}" for number in numbers))
        return ldk.LanguageModelDataModule(path, length, test=0.1, eos_token=None, tokenizer="whitespace")

    def targets(module, split, start):
        size = module.sequence_length
        return {start + window * size + 1 + place for window in module.indices(split) for place in range(size)}

    first = make(range(1000), 8)
    second = restored(make(range(-before, 1000 + after), length), saved(first))
    for split in ("val", "test"):
        then, now = targets(first, split, 0), targets(second, split, -before)
        assert now <= then
        assert len(then - now) < 2 * length


def picture(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8)).save(path)


@pytest.fixture(params=["bytes", "names"])
def known_by(request, monkeypatch):
    monkeypatch.setattr(identities, "MOST_FILES", 1000 if request.param == "bytes" else 0)
    return request.param


def detection(paths, **arguments):
    boxes = pd.DataFrame({"image": list(map(str, paths)), "xmin": 1, "ymin": 1, "xmax": 5, "ymax": 6, "label": "a"})
    return ldk.DetectionDataModule(boxes, test=0.2, num_workers=0, **arguments)


def stems(module):
    names = {split: [name for batch in module.loader(split) for name in batch.names] for split in SPLITS}
    return {split: {Path(name).stem for name in some} for split, some in names.items()}


def test_images_that_move_and_gain_a_second_folder(tmp_path, known_by):
    for number in range(40):
        picture(tmp_path / "old" / f"{number}.png", number)
    first = detection(sorted(tmp_path.glob("old/*")))
    before, state = stems(first), saved(first)
    shutil.move(tmp_path / "old", tmp_path / "set" / "a")
    picture(tmp_path / "set" / "b" / "new.png", 99)
    assert_kept(before, stems(restored(detection(tmp_path.glob("set/*/*")), state)))


def shards(folder, numbers, each, keys=None):
    images = [np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8) for number in numbers]
    samples = zip(keys or numbers, images, numbers, strict=True)
    written = ({"__key__": f"{key:03}", "npy": image, "cls": number} for key, image, number in samples)
    ldk.write_shards(written, folder, samples_per_shard=each, shuffle=False)
    return ldk.ShardDataModule(folder, extra_keys=["cls"], test=0.2, num_workers=0)


def test_shards_that_are_rewritten_and_grow_past_the_size_of_runs(tmp_path, monkeypatch, known_by):
    first, numbers = shards(tmp_path / "a", range(40), 7), range(49, 2, -1)
    before, state = members(first, range(40)), saved(first)
    monkeypatch.setattr(image_shards, "CUT_IN_RUNS_FROM", 0)
    assert_kept(before, members(restored(shards(tmp_path / "b", numbers, 5), state), numbers))


def test_shards_whose_keys_are_numbered_anew(tmp_path, known_by):
    first, numbers = shards(tmp_path / "a", range(40), 10), range(39, -1, -1)
    second = restored(shards(tmp_path / "b", numbers, 10, keys=range(40)), saved(first))
    if known_by == "bytes":
        assert members(second, numbers) == members(first, range(40))
    else:
        with pytest.raises(ResumeError, match="now names another image of the same size"):
            second.indices("val")


@pytest.mark.parametrize("kind", [ldk.DataModule, ldk.DatasetDataModule])
def test_named_samples(kind):
    old, new = [f"a/{number}" for number in range(50)], [f"top/a/{number}" for number in range(60, 4, -1)]
    first = kind(Rows(50, names=old), test=0.2)
    second = restored(kind(Rows(56, names=new), test=0.2), saved(first))
    assert_kept(members(first, old), members(second, [name[4:] for name in new]))


@pytest.mark.parametrize("kind", [ldk.DataModule, ldk.DatasetDataModule])
@pytest.mark.parametrize("wrap", [list, TensorDataset])
def test_two_unnamed_samples_that_swap_places_are_noticed(kind, wrap):
    first, values = kind(wrap(torch.arange(200.0))), torch.arange(200.0)
    assert restored(kind(wrap(values)), saved(first)).indices("val").tolist() == first.indices("val").tolist()
    swapped = [first.indices(split)[3] for split in ("train", "val")]
    values[swapped] = values[swapped[::-1]]
    with pytest.raises(ResumeError, match=r"has changed.*have no names"):
        list(restored(kind(wrap(values)), saved(first)).val_dataloader())


def test_a_reordered_dataset_does_not_resume_in_mid_epoch_even_without_splits():
    first = ldk.DatasetDataModule(list(range(100)), val=None, num_workers=0)
    next(iter(first.train_dataloader()))
    second = ldk.DatasetDataModule([0, 2, 1, *range(3, 100)], val=None, num_workers=0)
    with pytest.raises(ResumeError, match="the data has changed since"):
        list(restored(second, saved(first)).train_dataloader())


def test_streams_keep_their_settings_and_need_a_key_to_be_edited():
    def make(offset, **arguments):
        return ldk.StreamDataModule(lambda: ({"id": n, "x": n + offset} for n in range(50)), num_workers=0, **arguments)

    keyed = make(0, key="id")
    assert restored(make(1, key="id"), saved(keyed)).indices("val").tolist() == keyed.indices("val").tolist()
    with pytest.raises(ResumeError, match="split_seed: saved 0, now 1"):
        list(restored(make(1, key="id", split_seed=1), saved(keyed)).val_dataloader())
    with pytest.raises(ResumeError, match="without key="):
        list(restored(make(1), saved(make(0))).val_dataloader())


@pytest.mark.parametrize("form", ["bare", "absolute", "yolo"])
def test_a_second_folder_moves_almost_no_image_even_without_a_checkpoint(tmp_path, form):
    def make():
        paths = sorted(tmp_path.glob("images/*/*.png"))
        if form == "yolo":
            (tmp_path / "data.yaml").write_text("train: images\nnames: [a]\n")
            return ldk.DetectionDataModule(tmp_path / "data.yaml", test=0.2, num_workers=0)
        return detection(paths) if form == "absolute" else detection([it.name for it in paths], images=tmp_path)

    (tmp_path / "labels" / "a").mkdir(parents=True)
    for number in range(50):
        picture(tmp_path / "images" / "a" / f"{number}.png", number)
        (tmp_path / "labels" / "a" / f"{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    before = stems(make())
    picture(tmp_path / "images" / "b" / "new.png", 99)
    after = stems(make())
    assert sum(len(before[split] - after[split]) for split in SPLITS) <= 2


def test_a_checkpoint_of_format_1_keeps_its_split_by_whole_paths(tmp_path):
    paths = [tmp_path / "ab"[number % 2] / f"{number}.png" for number in range(10, 40)]
    for number, path in enumerate(paths):
        picture(path, number)
    names = sorted(path.relative_to(tmp_path).as_posix() for path in paths)
    then, state = ldk.DataModule(Rows(30, names=names), test=0.2), saved(detection(paths))
    state = {name: value for name, value in state.items() if name not in ("held_out", "probes")}
    module = restored(detection(paths), state | {"version": 1, "splits": saved(then)["splits"]})
    assert members(module, names) == members(then, names) != members(detection(paths), names)
    assert members(restored(detection(paths), saved(module)), names) == members(then, names)


@pytest.mark.parametrize(("arguments", "size"), [({}, 3), ({"val": "auto"}, 3), ({"val": 0.2}, 4)])
def test_an_explicit_val_wins_over_a_yolo_yaml(tmp_path, arguments, size):
    for number in range(23):
        split = "train" if number < 20 else "val"
        picture(tmp_path / "images" / split / f"{number}.png", number)
        (tmp_path / "labels" / split).mkdir(parents=True, exist_ok=True)
        (tmp_path / "labels" / split / f"{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [a]\n")
    module = ldk.DetectionDataModule(tmp_path / "data.yaml", **arguments)
    assert len(module.indices("val")) == size
    if not arguments:  # format 1's configs spelled the default out
        state = saved(module) | {"version": 1}
        hparams = {"annotations": str(tmp_path / "data.yaml"), "val": 0.2}
        torch.save({"DetectionDataModule": state, "datamodule_hyper_parameters": hparams}, tmp_path / "a.ckpt")
        assert len(ldk.DataModule.load_from_checkpoint(tmp_path / "a.ckpt").indices("val")) == size


@pytest.mark.parametrize("times", [["$9", "$10", "$1,100"], ["9.05.00", "10.00.00", "18.00.00"], ["9%", "10%", "99%"]])
def test_order_by_goes_by_what_a_cell_means(times):
    frame = table(30).assign(day=times[::-1] * 10)
    assert set(frame["day"][tabular(frame, order_by="day", val=0.3, test=None).indices("val")]) == {times[-1]}
