"""Targets of different tasks, missing labels, and checks that read past bad cells."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_data_kit import DataError, PredictionWriter, TabularDataModule, TabularEncoder
from lightning_data_kit.tabular import store
from tests.helpers import quiet_trainer

BOTH = ["price", "kind"]


def houses(rows=200):
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(size=rows).round(4), "b": rng.normal(size=rows).round(4)}
    kind = rng.choice(["flat", "hut", "villa"], rows, p=[0.7, 0.2, 0.1])
    return pd.DataFrame(columns | {"price": rng.normal(300, 50, rows).round(1), "kind": kind})


def sparse(rows=200):
    frame = houses(rows)
    return frame.assign(price=frame.price.where(frame.index % 3 > 0), kind=frame.kind.where(frame.index % 4 > 0))


def heads(target):
    return target[:, :1], torch.nn.functional.one_hot(target[:, 1].long(), 3).float()


FORMS = [
    lambda it: it,
    heads,
    lambda it: list(heads(it)),
    lambda it: torch.cat(heads(it), 1),
    lambda it: {"kind": it[:, 1].long(), "price": it[:, 0]},
]


@pytest.mark.parametrize("form", FORMS)
def test_targets_of_different_tasks_decode_and_are_written(tmp_path, whole, form):
    frame = houses()
    module = TabularDataModule(frame, BOTH, val=None, scale_target=True, predict=frame[["a", "b"]], batch_size=64)
    assert module.task == ["regression", "classification"] and module.num_classes == [None, 3]
    assert module.classes == [None, ["flat", "hut", "villa"]]
    target = whole(module).target
    assert target.dtype == torch.float32 and target[:, 0].std() == pytest.approx(1, abs=0.01)

    class Oracle(pl.LightningModule):
        def predict_step(self, batch):
            return form(target[batch.ids])

    outputs = quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out.csv")]).predict(Oracle(), datamodule=module)
    written = pd.read_csv(tmp_path / "out.csv")[["predicted_price", "predicted_kind"]].to_numpy()
    for got in (module.decode(form(target)), module.decode(outputs), written):
        assert got[:, 0].tolist() == pytest.approx(frame.price.tolist()) and (got[:, 1] == frame.kind).all()


def test_the_task_of_one_target_among_several():
    frame = houses().assign(rooms=np.arange(200) % 5)
    with pytest.raises(DataError, match=r"task=\{'rooms': "):
        TabularDataModule(frame, ["kind", "rooms"]).setup()
    for task in ({"Rooms": "regression"}, ["classification", "regression"]):
        module = TabularDataModule(frame, ["kind", "rooms"], task=task, stratify=True)
        assert module.num_classes == [3, None]
    restored = TabularDataModule(frame, ["kind", "rooms"], stratify=True)
    restored.load_state_dict(module.state_dict())
    assert restored.indices("val").tolist() == module.indices("val").tolist()
    for task, message in (({"room": "regression"}, "Did you mean 'rooms'"), (["regression"], "1 tasks for 2")):
        with pytest.raises(DataError, match=message):
            TabularDataModule(frame, ["kind", "rooms"], task=task)


def test_label_map_leaves_regression_targets_alone(whole):
    frame = houses().assign(price=lambda it: it.price.where(it.index % 2 == 0, 1.0), kind=[1, 2, 3, 3] * 50)
    module = TabularDataModule(frame, BOTH, label_map={1: None}, val=frame[:8])
    assert module.classes[1] == [2, 3] and len(module.indices()) == 150
    assert whole(module, "val").ids.tolist() == [1, 2, 3, 5, 6, 7]


def test_missing_labels_are_masked_when_asked_for(from_csv, whole, tmp_path):
    frame = sparse()
    with pytest.raises(DataError, match="missing_target='mask'"):
        from_csv(frame, "kind").setup()
    module = from_csv(frame, BOTH, missing_target="mask", scale_target=True)
    target, mask = (batch := whole(module)).target, batch.target_mask
    assert np.array_equal(mask, frame[BOTH].notna()) and mask.dtype == torch.bool
    assert set(target[~mask[:, 0], 0].tolist()) == {0} and set(target[~mask[:, 1], 1].tolist()) == {-100}
    assert target[mask[:, 0], 0].std(correction=0) == pytest.approx(1)
    assert module.decode(target)[:2, 1].tolist() == [None, frame.kind[1]]
    assert module.preview().info["text"].splitlines()[1].split()[:3] == ["0", "missing", "missing"]
    module.encoder.save(tmp_path / "encoder.json")
    assert TabularEncoder.load(tmp_path / "encoder.json") == module.encoder


@pytest.mark.parametrize(
    ("cells", "arguments", "target"),
    [
        (["1", "", "0", "NA"], {}, [1, -100, 0, -100]),
        (["yes", "?", "no", ""], {"missing": "?"}, [1, -100, 0, -100]),
        (["1", "-1", "0", "-1"], {"missing": -1}, [1, -100, 0, -100]),
        (["True", "", "False", ""], {}, [1, -100, 0, -100]),
        (["-100", "", "0.5", "nan"], {"train_transforms": lambda row: row, "num_workers": 0}, [-100, 0, 0.5, 0]),
    ],
)
def test_one_masked_target(from_csv, whole, cells, arguments, target):
    batch = whole(from_csv(pd.DataFrame({"x": range(4), "y": cells}), "y", missing_target="mask", **arguments))
    assert batch.target.tolist() == target and batch.target_mask.tolist() == [True, False, True, False]


def test_a_mask_hides_no_fault(from_csv):
    with pytest.raises(DataError, match="line 7: '3OO'"):
        from_csv(
            sparse().astype(object).assign(price=lambda it: it.price.where(it.index != 5, "3OO")),
            BOTH,
            missing_target="mask",
        ).setup()
    with pytest.raises(DataError, match="missing in every training row"):
        from_csv(pd.DataFrame({"x": range(3), "y": [None, 0.5, 1.5]}), "y", missing_target="mask", val=[1, 2]).setup()


def test_stratify_and_check_go_by_the_labels_that_there_are():
    frame = sparse(400)
    module = TabularDataModule(frame, BOTH, missing_target="mask", stratify=True)
    counts = [rows.kind.fillna("").value_counts() for rows in (frame.iloc[module.indices("val")], frame)]
    assert ((counts[0] - counts[1] / 5).abs() <= 1).all()
    report = module.check()
    assert not report.findings and report.classes.labels == ["kind=flat", "kind=hut", "kind=villa"]
    assert np.sum(list(report.classes.counts.values())) == 300
    leaky = frame.assign(code=houses(400).kind.str[0], net=houses(400).price * 0.8)
    summaries = [it.summary for it in TabularDataModule(leaky, BOTH, missing_target="mask").check().findings]
    assert summaries == ["the target 'price' can be read off 'net'", "the target 'kind' can be read off 'code'"]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_check_goes_on_past_bad_cells_and_leaves_no_trace(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(store, "CELLS_IN_A_PART", 1)
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 1 if on_disk else 9)
    frame = houses(2500).assign(day=pd.date_range("2020-01-01", periods=2500).astype(str), e=[[0.5, 1.5]] * 2500)
    frame = frame.assign(code=frame.kind.str[0]).astype(object)
    val = frame[100:150].reset_index(drop=True)
    bad = {
        "a": ([5, 2000], "1..2"),
        "price": ([7], "soon"),
        "kind": ([9], ""),
        "day": ([3], "2020-13-45"),
        "e": ([4], "[1.5]"),
    }
    for name, (rows, cell) in bad.items():
        frame.loc[rows, name] = cell
    val.loc[2, "kind"] = "tent"
    frame.to_csv(tmp_path / "train.csv", index=False)
    val.to_csv(tmp_path / "val.csv", index=False)
    module = TabularDataModule(tmp_path / "train.csv", BOTH, val=tmp_path / "val.csv", cache=tmp_path / "cache")
    for _ in range(2):
        report = module.check()
        refused = [it for it in report.findings if it.kind == "refused"]
        assert [(it.split, it.ids) for it in refused] == [("train", rows) for rows, _ in bad.values()] + [("val", [2])]
        assert "train.csv line 7: '1..2'" in refused[0].advice and report.samples == {"train": 2500, "val": 50}
        assert {"leak", "giveaway"} <= {it.kind for it in report.findings}
    with pytest.raises(DataError, match="line 7"):
        module.setup()


def test_bad_cells_in_training_hide_none_in_a_named_set():
    frame = houses().astype(object)
    frame.loc[[5, 160], "a"] = "1..2"
    report = TabularDataModule(frame[:100], "kind", val_sets={"old": frame[100:150], "new": frame[150:]}).check()
    assert [(it.split, it.ids) for it in report.findings if it.kind == "refused"] == [("train", [5]), ("val/new", [10])]
