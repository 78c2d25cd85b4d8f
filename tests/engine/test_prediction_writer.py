"""Tables and masks from all ranks. Detections are in tests/detection."""

import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

from lightning_data_kit import DataError, PredictionWriter, SegmentationDataModule, TabularDataModule
from lightning_data_kit.testing import run_ranks
from tests.detection.test_predictions import Oracle, predict
from tests.helpers import quiet_trainer
from tests.servers import s3_server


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


def test_masks_replace_an_earlier_runs_and_nothing_else(make, tmp_path):
    def run():
        return predict(make(), tmp_path / "out", model=Oracle(bright))

    out = run()
    for name in ("notes.txt", "5.png"):
        (out / name).write_text("mine")
    for folder in ("images", "masks"):
        (tmp_path / folder / "0.png").unlink()
    run()
    assert sorted(path.stem for path in out.iterdir()) == [*"12345", "notes", "predictions"]
    for folder in ("images", "masks"):
        (tmp_path / folder / "4.png").rename(tmp_path / folder / "5.png")
    with pytest.raises(DataError, match=r"No earlier run lists '5\.png'"):
        run()
    assert (out / "5.png").read_text() == "mine"


def test_the_masks_of_a_run_that_crashed_are_replaced(make, tmp_path):
    for number in range(5, 80):
        shutil.copy(tmp_path / "images/0.png", tmp_path / f"images/{number}.png")
        shutil.copy(tmp_path / "masks/0.png", tmp_path / f"masks/{number}.png")
    with pytest.raises(ZeroDivisionError):
        predict(make(), tmp_path / "out", model=Oracle(lambda batch: 1 / 0 if 79 in batch.ids else bright(batch)))
    assert len(list(tmp_path.glob("out/*.png"))) == 64
    data = make()
    data.predict = tmp_path / "images/7.png"
    assert [path.name for path in predict(data, tmp_path / "out", model=Oracle(bright)).glob("*.png")] == ["7.png"]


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
        assert [file.name for file in writer.location.walk()] == ["3.png", "predictions.csv"]
