"""Tables and masks from all ranks. Detections are in tests/detection."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

from lightning_data_kit import (
    DataError,
    DetectionDataModule,
    PredictionWriter,
    SegmentationDataModule,
    TabularDataModule,
    toy,
)
from lightning_data_kit.engine.mask_folder import LISTING
from lightning_data_kit.storage.files import Location
from lightning_data_kit.testing import run_ranks
from tests.detection.test_predictions import Oracle, predict
from tests.helpers import quiet_trainer
from tests.servers import s3_server
from tests.tars import pair_shards

ROWS = b"x,y\n0.1,a\n0.2,b\n0.3,a\n0.4,b\n0.5,a\n0.6,b\n"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ids(batch):
    return {"seen": batch.ids}


def test_a_table_is_decoded_and_in_order(tmp_path):
    x = np.random.default_rng(0).normal(size=141)
    table = pd.DataFrame({"x": x, "sign": np.where(x > x.mean(), "up", "down")})

    def run(name, devices, answer):
        data = TabularDataModule(table, "sign", val=None, predict=table[["x"]], batch_size=2)
        return predict(data, tmp_path / name, devices, Oracle(answer))

    run_ranks(lambda: run("two.csv", 2, lambda batch: torch.hstack([-batch.numeric, batch.numeric])), 2)
    assert pd.read_csv(tmp_path / "two.csv").to_dict("list") == {"id": [*range(141)], "predicted_sign": [*table.sign]}
    own = pd.read_parquet(run("own.parquet", 1, lambda batch: {"twice": torch.stack([batch.ids] * 2, dim=1)}))
    assert own.to_dict("list") == {name: [*range(141)] for name in ("id", "twice_0", "twice_1")}


def bright(batch):
    return batch.images[:, 0] > 0.5


@pytest.fixture
def make(tmp_path):
    for number in range(5):
        mask = np.zeros((20, 40 - 10 * (number % 2)), np.uint8)
        mask[4 : 8 + 2 * number, 10:] = 1
        for folder, values in (("images", 255 * mask), ("masks", mask)):
            (tmp_path / folder).mkdir(exist_ok=True)
            PIL.Image.fromarray(values).save(tmp_path / folder / f"{number}.png")
    folders = {"images": tmp_path / "images", "masks": tmp_path / "masks", "predict": tmp_path / "images"}
    return lambda: SegmentationDataModule(**folders, image_size=120, batch_size=2, num_workers=0)


@pytest.mark.parametrize(
    ("devices", "answer"),
    [
        (2, bright),
        (1, lambda batch: torch.stack([1 - batch.images[:, 0], batch.images[:, 0]], dim=1)),
        (1, lambda batch: batch.to_original(bright(batch).long())),
    ],
)
def test_masks_are_written_at_their_files_size(make, tmp_path, devices, answer):
    run_ranks(lambda: [predict(make(), tmp_path / "out", devices, Oracle(answer)) for _ in range(2)], devices)
    names = pd.read_csv(tmp_path / "out/predictions.csv")["mask"].tolist()
    assert names == [f"{number}.png" for number in range(5)]
    for name in names:
        assert np.array_equal(*(PIL.Image.open(tmp_path / folder / name) for folder in ("out", "masks")))


@pytest.mark.parametrize(("path", "message"), [("masks", "new folder"), ("a.csv", "a folder"), ("out", "threshold")])
def test_masks_that_cannot_be_written(make, tmp_path, path, message):
    with pytest.raises(DataError, match=message):
        predict(make(), tmp_path / path, model=Oracle(lambda batch: batch.images[:, 0]))


def test_masks_replace_only_those_that_are_written_again(make, tmp_path):
    def run():
        return predict(make(), tmp_path / "out", model=Oracle(bright))

    out = run()
    for name in ("notes.txt", "5.png"):
        (out / name).write_text("mine")
    for folder in ("images", "masks"):
        (tmp_path / folder / "0.png").unlink()
    first = contents(out)
    (out / "1.png").write_text("stale")
    run()
    assert {name: content for name, content in contents(out).items() if content != first[name]}.keys() == {LISTING}
    assert contents(out).keys() == first.keys()
    assert pd.read_csv(out / LISTING)["mask"].tolist() == [f"{number}.png" for number in (1, 2, 3, 4, 0)]
    for folder in ("images", "masks"):
        (tmp_path / folder / "4.png").rename(tmp_path / folder / "5.png")
    with pytest.raises(DataError, match=r"'5\.png' in .* was not written by an earlier run"):
        run()
    assert (out / "5.png").read_text() == "mine"


def test_the_masks_of_a_run_that_crashed_are_replaced(make, tmp_path):
    for number in range(5, 80):
        shutil.copy(tmp_path / "images/0.png", tmp_path / f"images/{number}.png")
        shutil.copy(tmp_path / "masks/0.png", tmp_path / f"masks/{number}.png")
    with pytest.raises(ZeroDivisionError):
        predict(make(), tmp_path / "out", model=Oracle(lambda batch: 1 / 0 if 79 in batch.ids else bright(batch)))
    assert len(list(tmp_path.glob("out/*.png"))) == 64
    assert len(pd.read_csv(predict(make(), tmp_path / "out", model=Oracle(bright)) / LISTING)) == 80


@pytest.mark.parametrize(
    "listing", ["image,mask\n0.jpg,0.png\n", "id,name,mask,author\n0,0.jpg,0.png,Ann\n", "id,name,mask_0\n0,0.jpg,1\n"]
)
def test_another_programs_list_does_not_mark_a_folder_as_ours(make, tmp_path, listing):
    (tmp_path / "masks/predictions.csv").write_text(listing)
    with pytest.raises(DataError, match="new folder"):
        predict(make(), tmp_path / "masks", model=Oracle(bright))
    assert (tmp_path / "masks/0.png").exists() and (tmp_path / "masks/predictions.csv").read_text() == listing


def test_masks_in_a_bucket(make, tmp_path):
    with s3_server(tmp_path / "masks") as options:
        for images in ("images", "images/3.png"):
            data, writer = make(), PredictionWriter("s3://bucket/out", options)
            data.predict = tmp_path / images
            quiet_trainer(callbacks=[writer]).predict(Oracle(bright), datamodule=data)
        assert [file.name for file in writer.location.walk()] == [*(f"{n}.png" for n in range(5)), LISTING]
        data.predict, data.storage_options = "s3://bucket/out", options
        with pytest.raises(DataError, match="predict argument"):
            quiet_trainer(callbacks=[writer]).predict(Oracle(bright), datamodule=data)

        Location.of("s3://bucket/tables/rows.csv", options).write("", ROWS)
        writer = PredictionWriter("s3a://bucket/tables/rows.csv", options)
        for given in ("s3://bucket/tables/rows.csv", "s3://bucket/tables/", "s3://bucket/t*/*.csv"):
            data = TabularDataModule(given, "y", val=None, predict=pd.DataFrame({"x": [0.5]}), storage_options=options)
            with pytest.raises(DataError, match="data argument"):
                quiet_trainer(callbacks=[writer]).predict(Oracle(ids), datamodule=data)
        assert writer.location.read() == ROWS


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A table in a folder, with links to both, and a copy in another folder."""
    monkeypatch.chdir(tmp_path)
    for folder in ("data/part", "other", "links"):
        Path(folder).mkdir(parents=True)
    for name in ("data/part/rows.csv", "other/rows.csv"):
        Path(name).write_bytes(ROWS)
    Path("linked").symlink_to("data")
    Path("links/rows.csv").symlink_to("../data/part/rows.csv")
    os.link("data/part/rows.csv", "hard.csv")
    return tmp_path / "data/part/rows.csv"


def rows_module(**arguments):
    settings = {"data": "other/rows.csv", "val": None, "predict": "other/rows.csv", "batch_size": 2}
    return TabularDataModule(target="y", **settings | arguments)


def never(batch):
    raise AssertionError("The refusal comes before any work.")


@pytest.mark.parametrize("argument", ["data", "val", "test", "predict"])
def test_a_table_that_is_an_input_is_refused_by_any_spelling(table, argument):
    inputs = [table, "data", "links", "linked/**/*.csv", ["other/rows.csv", "links/rows.csv"], f"file://{table}"]
    outputs = ["data/../data/part/rows.csv", "linked/part/rows.csv", "links/rows.csv", "hard.csv", f"file://{table}"]
    for given, path in [*((given, table) for given in inputs), *((table, path) for path in outputs)]:
        with pytest.raises(DataError, match=f"{argument} argument"):
            predict(rows_module(**{argument: given}), path, model=Oracle(never))
    assert table.read_bytes() == ROWS
    assert pd.read_csv(predict(rows_module(), table, model=Oracle(ids)))["id"].tolist() == [*range(6)]


def test_every_rank_refuses(table):
    def run():
        os.chdir(table.parents[2])
        with pytest.raises(DataError, match="predict argument"):
            predict(rows_module(predict=table), table, 2, Oracle(never))

    run_ranks(run, 2, timeout=60)


def test_annotations_are_inputs_and_results_among_images_are_not(tmp_path):
    boxes = toy.shapes(tmp_path / "shapes", 3, 32)
    for given in (boxes, boxes.parent):
        data = DetectionDataModule(given, val=None, predict=boxes.parent, image_size=32, num_workers=0)
        with pytest.raises(DataError, match="as an input"):
            predict(data, boxes, model=Oracle(never))
    data = DetectionDataModule(boxes, boxes.parent, val=None, predict=boxes.parent, image_size=32, num_workers=0)
    assert [len(pd.read_csv(predict(data, boxes.parent / "found.csv"))) for _ in range(2)] == [3, 3]


def test_an_earlier_runs_masks_that_became_inputs_are_refused(make, tmp_path):
    out = predict(make(), tmp_path / "out", model=Oracle(bright))
    before = contents(out)
    (tmp_path / "link").symlink_to(out)
    pair = {"images": tmp_path / "images", "masks": tmp_path / "link"}
    for name, value in [("masks", out), ("predict", out / "*.png"), ("val", pair), ("test", [*pair.values()])]:
        data = SegmentationDataModule(
            **{"masks": tmp_path / "masks", "predict": pair["images"], name: value}, images=pair["images"]
        )
        with pytest.raises(DataError, match="as an input"):
            predict(data, out, model=Oracle(never))
    assert contents(out) == before


def test_masks_may_lie_in_a_folder_of_shards(tmp_path):
    pair_shards(tmp_path / "shards", [3])
    data = SegmentationDataModule(tmp_path / "shards", val=None, predict=tmp_path / "shards", num_workers=0)
    for _ in range(2):
        assert len(pd.read_csv(predict(data, tmp_path / "shards/out", model=Oracle(bright)) / LISTING)) == 3
    with pytest.raises(DataError, match="as an input"):
        predict(data, next(tmp_path.glob("shards/*.tar")), model=Oracle(never))


@pytest.mark.filterwarnings("ignore:.*is not overwritten")
@pytest.mark.parametrize(
    "trial", [{"fast_dev_run": True}, {"limit_predict_batches": 1}, {"limit_predict_batches": 0.4}]
)
def test_a_trial_run_replaces_nothing(make, table, tmp_path, trial):
    def run(data, path, answer, **limits):
        quiet_trainer(callbacks=[PredictionWriter(tmp_path / path)], **limits).predict(Oracle(answer), datamodule=data)
        return len(pd.read_csv(tmp_path / path / ("" if "." in path else LISTING)))

    for data, path, answer, length in ((make(), "out", bright, 5), (rows_module(), "out.csv", ids, 6)):
        assert [run(data, path, answer, **trial), run(data, path, answer)] == [2, length]
    before = contents(tmp_path)
    run(make(), "out", lambda batch: ~bright(batch), **trial)
    run(rows_module(), "out.csv", ids, **trial)
    assert contents(tmp_path) == before


def test_a_write_that_fails_halfway_leaves_the_earlier_file(table, tmp_path):
    resource = pytest.importorskip("resource")

    def run():
        os.chdir(tmp_path)
        before = contents(predict(rows_module(), tmp_path / "out/rows.csv", model=Oracle(ids)).parent)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        with pytest.raises((OSError, DataError), match="too large"):
            predict(rows_module(), "out/rows.csv", model=Oracle(lambda batch: {"long": ["x" * 10**6] * 2}))
        assert contents(tmp_path / "out") == before

    run_ranks(run, 1, timeout=60)
    assert (tmp_path / "out/rows.csv").stat().st_mode == table.stat().st_mode
