"""Predictions on their way back: to original pixels, to COCO results, and into one file from all ranks."""

import json

import lightning.pytorch as pl
import pandas as pd
import PIL.Image
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lightning_data_kit import DataError, DetectionDataModule, PredictionWriter, toy
from lightning_data_kit.testing import run_ranks
from tests.helpers import quiet_trainer


class Oracle(pl.LightningModule):
    def __init__(self, answer=lambda batch: batch.targets):
        super().__init__()
        self.answer = answer

    def predict_step(self, batch):
        return self.answer(batch)


def predict(data, path, devices=1, model=None):
    quiet_trainer(devices=devices, callbacks=[PredictionWriter(path)]).predict(model or Oracle(), datamodule=data)
    return path


def mean_average_precision(truth, results):
    dataset, truth = json.loads(truth.read_text()), COCO()
    for annotation in dataset["annotations"]:
        annotation["id"] += 1  # pycocotools takes a match with annotation 0 for a miss
    truth.dataset = {"info": {}, **dataset}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


@pytest.fixture(scope="module")
def annotations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    table = pd.read_csv(toy.shapes(folder, 71, 90))
    ids = {name: 900 - 7 * n for n, name in enumerate([*table["filename"].unique(), *toy.SHAPES])}
    images = [{"id": ids[name], "file_name": name} for name in table["filename"].unique()]
    boxes = [
        {"id": n, "image_id": ids[name], "category_id": ids[shape], "bbox": [x, y, r - x, b - y]}
        | {"area": (r - x) * (b - y), "iscrowd": 0}
        for n, (name, shape, x, y, r, b) in enumerate(table.to_numpy(), 1)
        if name != "00003.jpg"
    ]
    categories = [{"id": ids[name], "name": name} for name in toy.SHAPES]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return folder / "coco.json"


def module(annotations, **arguments):
    settings = {"val": annotations, "predict": annotations, "image_size": (40, 56), "num_workers": 0}
    return DetectionDataModule(annotations, **settings | arguments)


def results_of(data):
    return [result for batch in data.val_dataloader() for result in batch.to_coco(batch.targets)]


@pytest.mark.parametrize("arguments", [{}, {"target_format": "cxcywh", "background": False}])
def test_the_truth_scores_one(annotations, arguments):
    assert mean_average_precision(annotations, results_of(module(annotations, **arguments))) == pytest.approx(1)


def test_the_truth_of_real_data_scores_one(real_data):
    path = real_data / "chess/_annotations.coco.json"
    assert mean_average_precision(path, results_of(module(path, image_size=320))) == pytest.approx(1)


def test_all_ranks_results_come_in_the_order_of_the_source(annotations, tmp_path):
    run_ranks(lambda: predict(module(annotations, batch_size=1), tmp_path / "two.json", 2), 2)
    mapped = Oracle(lambda batch: batch.to_original(batch.targets))
    one = predict(module(annotations), tmp_path / "new/one.json", model=mapped)
    assert one.read_text() == (tmp_path / "two.json").read_text()
    assert mean_average_precision(annotations, str(one)) == pytest.approx(1)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_table_of_detections_reads_as_annotations(annotations, tmp_path, suffix):
    data = module(annotations)
    path = predict(data, tmp_path / f"found.{suffix}")
    found, truth = DetectionDataModule(path, annotations.parent).read(path), data.read(annotations)
    assert (found.names.tolist(), found.offsets.tolist()) == (truth.names.tolist(), truth.offsets.tolist())
    assert found.boxes == pytest.approx(truth.boxes, abs=0.001)
    assert found.classes[found.codes].tolist() == truth.classes[truth.codes].tolist()


def test_a_checkpoint_brings_the_category_ids(annotations, tmp_path):
    PIL.Image.new("RGB", (112, 80)).save(tmp_path / "new.png")
    data = DetectionDataModule(tmp_path / "gone.json", predict=tmp_path / "new.png", image_size=(40, 56))
    data.load_state_dict(module(annotations).state_dict())
    found = {"boxes": torch.tensor([[1.0, 2, 3, 5]]), "labels": torch.tensor([1]), "scores": torch.tensor([0.5])}
    results = json.loads(predict(data, tmp_path / "out.json", model=Oracle(lambda _: [found])).read_text())
    assert results == [{"image_id": 0, "category_id": 900 - 7 * 73, "bbox": [2, 4, 4, 6], "score": 0.5}]


def test_no_detections_at_all(annotations, tmp_path):
    nothing = Oracle(lambda batch: [{"boxes": torch.empty(0, 4), "labels": torch.empty(0)}] * len(batch.ids))
    assert json.loads(predict(module(annotations), tmp_path / "out.json", model=nothing).read_text()) == []


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [("out.txt", lambda batch: batch.targets, "must end in"), ("out.csv", lambda batch: batch.ids, "dict of 'boxes'")],
)
def test_what_cannot_be_written_is_refused_at_the_first_batch(annotations, tmp_path, name, answer, message):
    with pytest.raises(DataError, match=message):
        predict(module(annotations), tmp_path / name, model=Oracle(answer))
