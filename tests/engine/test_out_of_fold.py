"""``predict="val"``, and PredictionWriter's ``keep`` and ``probabilities``."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import lightning_data_kit as ldk
from lightning_data_kit import DataError, Part, PredictionWriter, ResumeError
from lightning_data_kit.testing import run_ranks
from tests import kinds
from tests.helpers import quiet_trainer


class Model(kinds.Watcher):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def predict_step(self, batch):
        return self.answer(batch)


def own_ids(batch):
    return {"seen": batch["id"] if isinstance(batch, dict) else batch.ids}


def written(data, path, answer=own_ids, devices=1, ckpt_path=None, **options):
    trainer = quiet_trainer(devices=devices, callbacks=[PredictionWriter(path, **options)])
    trainer.predict(Model(answer), datamodule=data, ckpt_path=ckpt_path)
    if path.suffix in ("", ".csv"):
        return pd.read_csv(path if path.suffix else path / "predictions.csv", dtype=str, keep_default_na=False)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kinds.write_data(tmp_path_factory.mktemp("kinds"))


def make(kind, folder, **arguments):
    return kinds.make(kind, folder, **{"num_workers": 0, **arguments})


ANSWERS = {"detection": lambda batch: batch.targets, "segmentation": lambda batch: batch.images[:, 0] > 0}


@pytest.mark.parametrize("kind", [kind for kind in kinds.KINDS if kind != "stream"])
def test_the_folds_join_to_one_prediction_for_each_sample(kind, folder, tmp_path):
    data, found = make(kind, folder, folds=3, predict="val"), []
    for fold in data.each_fold():
        path = tmp_path / f"{fold.fold}{'' if kind == 'segmentation' else '.csv'}"
        rows = written(fold, path, ANSWERS.get(kind, own_ids))
        ids = sorted({int(name[:5]) for name in rows.filename}) if kind == "detection" else list(map(int, rows.id))
        assert ids == fold.indices("val").tolist() == fold.indices("predict").tolist()
        assert kind in ANSWERS or rows.seen.equals(rows.id)
        found += ids
    assert sorted(found) == list(range(len(make(kind, folder, val=None).indices())))


@pytest.mark.parametrize("kind", kinds.KINDS)
@pytest.mark.parametrize("split", ["train", "day"])
def test_training_data_and_named_sets_come_as_evaluation_has_them(kind, folder, split):
    def never(sample):
        raise AssertionError

    whole = make(kind, folder, val=None)
    settings = {"val": None, "global_batch_size": 64, "train_transforms": never}
    data = make(kind, folder, predict=split, val_sets={"day": whole.data}, **settings)
    (got,), (expected,) = data.predict_dataloader(), make(kind, folder, test=whole.data, **settings).test_dataloader()
    assert kinds.digest(got) == kinds.digest(expected)
    assert f"predict: those of {'train' if split == 'train' else 'val/day'}" in str(data)


def test_a_checkpoint_decides_what_is_out_of_fold_on_any_ranks(tmp_path):
    table = pd.DataFrame({"key": [f"{n:04d}" for n in range(60)], "x": np.sin(range(60)), "y": ["a", "b"] * 30})
    table[:50].to_csv(tmp_path / "rows.csv", index=False)

    def data(fold=1):
        return ldk.TabularDataModule(tmp_path / "rows.csv", "y", drop="key", folds=3, fold=fold, predict="val")

    (trainer := quiet_trainer(max_epochs=1)).fit(Model(None), trained := data())
    trainer.save_checkpoint(checkpoint := tmp_path / "fold.ckpt")
    table[::-1].to_csv(tmp_path / "rows.csv", index=False)
    run_ranks(lambda: written(data(), tmp_path / "two.csv", devices=2, ckpt_path=checkpoint, keep="key"), 2)
    one = written(ldk.TabularDataModule.load_from_checkpoint(checkpoint), tmp_path / "one.csv", keep="key")
    assert sorted(one.key) == table.key[trained.indices("val")].tolist()
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()
    with pytest.raises(ResumeError):
        written(data(fold=0), tmp_path / "leak.csv", ckpt_path=checkpoint)


def test_a_path_with_a_splits_name_is_never_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test").mkdir()
    (tmp_path / "test/rows.csv").write_text("x\n0.5\n")
    table = pd.DataFrame({"x": np.sin(range(20)), "y": ["a", "b"] * 10})
    assert len(ldk.TabularDataModule(table, "y", predict="test").indices("predict")) == 1
    assert len(ldk.TabularDataModule(table, "y", test=0.25, predict="split:test").indices("predict")) == 5
    with pytest.raises(DataError, match="both a split and a path"):
        ldk.TabularDataModule(table, "y", test=0.25, predict="test")


@pytest.mark.parametrize("kind", ["table", "text"])
def test_kept_values_are_the_inputs_own(kind, tmp_path):
    codes, large = ["007", "1.10", "NA", "", "+3", "1e3"], [2**62 + 1, None, 3, 4, 5, 6]
    common = {"x": np.sin(range(6)), "words": list("abcdef"), "y": ["a", "b"] * 3}
    pd.DataFrame({"id": codes, **common}).to_csv(tmp_path / "a.csv", index=False)
    pyarrow.parquet.write_table(pa.table({"id": large, **common}), tmp_path / "b.parquet")

    def run(data, name, keep="id"):
        settings = {"target": "y", "val": None, "predict": "train", "num_workers": 0}
        if kind == "table":
            return written(ldk.TabularDataModule(data, drop="id", **settings), tmp_path / name, keep=keep)
        return written(ldk.TextDataModule(data, text="words", **settings), tmp_path / name, keep=keep)

    rows = run(tmp_path / "a.csv", "out.csv")
    assert list(rows) == ["id", "sample_id", "seen"] and rows.id.tolist() == codes
    as_text = [str(value or "") for value in large]
    assert run(tmp_path / "b.parquet", "out.csv").id.tolist() == as_text
    assert pyarrow.parquet.read_table(run(tmp_path / "b.parquet", "out.parquet"))["id"].to_pylist() == large
    rows = json.loads(run(tmp_path / "b.parquet", "out.json", ["id", "x"]).read_text())
    assert [(row["id"], row["x"]) for row in rows] == list(zip(large, common["x"], strict=True))
    assert run([Part(tmp_path / "a.csv"), Part(tmp_path / "b.parquet")], "out.csv").id.tolist() == codes + as_text
    with pytest.raises(DataError, match="no column 'idd'"):
        run(tmp_path / "a.csv", "out.csv", "idd")


@pytest.mark.parametrize("kind", ["classification", "detection", "tiles", "segmentation"])
def test_images_keep_their_tables_columns(kind, folder, tmp_path):
    table = pd.read_csv(folder / ("classes.csv" if kind == "classification" else "boxes.csv"))
    table = table.assign(visit=table.iloc[:, 0].str[:5])
    settings = {"image_size": 16, "predict": "val", "num_workers": 0}
    if kind == "classification":
        data = ldk.ImageClassificationDataModule(table, folder / "images", target="label", **settings)
        rows = written(data, tmp_path / "out.csv", keep="visit")
    elif kind == "segmentation":
        for _ in range(2):  # the second run reads the first one's list
            rows = written(make(kind, folder, predict="val"), tmp_path / "out", ANSWERS[kind], keep="shard")
        assert len(rows) == 6 and rows.input_shard.str.endswith(".tar").all()
        return
    else:
        settings |= {"tiles": ldk.Tiles(32), "predict": "train"} if kind == "tiles" else {}
        data = ldk.DetectionDataModule(table, folder / "images", **settings)
        rows = written(data, tmp_path / "out.csv", ANSWERS["detection"], keep="visit")
    assert len(rows) and rows.visit.equals(rows["name" if kind == "classification" else "filename"].str[:5])


class Visits:
    def __len__(self):
        return 41

    def __getitem__(self, index):
        if index == 7:
            raise OSError("damaged")
        return {"id": index, "key": f"{index:03d}", "label": index % 3}


def visits():
    return ({"id": index, "key": f"{index:03d}"} for index in range(41))


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_datasets_and_streams_on_two_ranks(kind, tmp_path):
    def data():
        if kind == "stream":
            return ldk.StreamDataModule(visits, key="id", val=0.5, predict="val", batch_size=3, num_workers=0)
        return ldk.DatasetDataModule([0], val=None, predict=Visits(), on_error="skip", batch_size=3, num_workers=0)

    run_ranks(lambda: written(data(), tmp_path / "two.csv", devices=2, keep="key"), 2)
    rows = written(data(), tmp_path / "one.csv", keep="key")
    assert (
        rows.id.tolist()
        == rows.seen.tolist()
        == [str(it) for it in data().indices("predict") if it != 7 or kind == "stream"]
    )
    assert rows.key.equals(rows.id.str.zfill(3))
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()


@pytest.mark.parametrize("is_own", [False, True])
def test_a_streams_lists_and_dicts_stay_with_their_samples(tmp_path, is_own):
    samples = [{"id": n, "pair": [n, 10 + n], "tags": [f"a{n}", f"b{n}"], "at": {"x": n, "y": -n}} for n in range(4)]
    samples = [{**it, "note": None if it["id"] % 2 else "text", "nothing": []} for it in samples]
    collate = (lambda rows: {name: [row[name] for row in rows] for name in rows[0]}) if is_own else None
    data = ldk.StreamDataModule(samples, predict=samples, collate_fn=collate, batch_size=2, num_workers=0)
    path = written(data, tmp_path / "out.json", keep=list(samples[0]))
    assert [{name: row[name] for name in samples[0]} for row in json.loads(path.read_text())] == samples


def test_a_kept_field_that_is_not_collated_by_sample_is_refused(tmp_path):
    samples = [{"id": n, "pair": [n, 10 + n]} for n in range(4)]
    collate = torch.utils.data.default_collate
    data = ldk.StreamDataModule(samples, predict=samples, collate_fn=collate, batch_size=4, num_workers=0)
    with pytest.raises(ldk.DataError, match="each of a batch's 4 samples"):
        written(data, tmp_path / "out.json", keep=["pair"])


def test_a_backtest_lines_up_with_the_input(tmp_path):
    days = pd.date_range("2020-01-01", periods=40).astype(str)
    table = pd.DataFrame({"day": days, "units": np.arange(40) * 1.5, "note": [f"{n:03d}" for n in range(40)]})
    data = ldk.TimeSeriesDataModule(table, "day", "units", history=4, horizon=3, drop="note", predict="val")
    rows = written(data, tmp_path / "out.csv", lambda batch: batch.target, keep=["note", "units"])
    assert rows.predicted_units.astype(float).tolist() == pytest.approx(rows.units.astype(float).tolist(), abs=1e-3)
    assert rows.day.tolist() == days[rows.note.astype(int)].tolist() and set(rows.steps_ahead) == {"1", "2", "3"}


LOGITS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)) * 3


def labeled(kind, folder, task):
    labels = {"binary": {"y": ["no", "yes"] * 20}, "multiclass": {"y": (["a", "b", "c"] * 14)[:40]}}
    labels = labels.get(task) or {name: (LOGITS[:, at] > 0).int().tolist() for at, name in enumerate("abc")}
    table, target = pd.DataFrame(labels), "y" if "y" in labels else list(labels)
    settings = {"val": None, "predict": "train", "num_workers": 0}
    if kind == "table":
        return ldk.TabularDataModule(table.assign(x=np.sin(range(40))), target, task="classification", **settings)
    if kind == "text":
        return ldk.TextDataModule(table.assign(words="so"), text="words", target=target, **settings)
    if kind == "images":
        table = table[:30].assign(image=[f"{number:05d}.jpg" for number in range(30)])
        return ldk.ImageClassificationDataModule(table, folder / "images", target=target, image_size=16, **settings)
    values = table.y if target == "y" else torch.tensor(table.to_numpy())
    return ldk.DatasetDataModule([{"id": at, "label": it} for at, it in enumerate(values)], **settings)


@pytest.mark.parametrize("kind", ["table", "text", "images", "dataset"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_probabilities_by_class_name(kind, task, folder, tmp_path):
    logits = LOGITS[:, 0] if task == "binary" else LOGITS
    expected = logits.softmax(1) if task == "multiclass" else logits.sigmoid()
    several = {"table": ["a_1", "b_1", "c_1"], "dataset": [0, 1, 2]}.get(kind, "abc")
    names = {"binary": ["yes"], "multiclass": "abc", "multilabel": several}[task]
    for scores, mode in ((logits, "from_logits"), (expected, "as_given")):

        def answer(batch, scores=scores):
            return scores[own_ids(batch)["seen"]]

        rows = written(labeled(kind, folder, task), tmp_path / "out.csv", answer, probabilities=mode)
        got = rows[[f"probability_{name}" for name in names]].to_numpy(float)
        assert got == pytest.approx(expected.reshape(40, -1)[: len(rows)].numpy(), abs=1e-6)
    if task == "binary":
        assert rows.iloc[:, -3].tolist() == ["yes" if it > 0 else "no" for it in logits[: len(rows)]]


@pytest.mark.parametrize(
    ("task", "scores", "mode", "message"),
    [
        ("multiclass", LOGITS.softmax(1), "from_logits", "second softmax"),
        ("binary", LOGITS[:, 0].sigmoid(), "from_logits", "second softmax"),
        ("multiclass", LOGITS.sigmoid(), "as_given", "add up to 1"),
        ("multiclass", LOGITS.argmax(1), "as_given", "argmax"),
        ("binary", LOGITS, "from_logits", "3 scores a sample for 2"),
        ("binary", LOGITS, True, "must say what"),
    ],
)
def test_scores_are_never_guessed_at(task, scores, mode, message, tmp_path):
    with pytest.raises(DataError, match=message):
        written(labeled("table", None, task), tmp_path / "out.csv", lambda batch: scores[batch.ids], probabilities=mode)
    assert not (tmp_path / "out.csv").exists()
