"""Metrics that gather lists give the one-process value when the ranks hold different numbers of samples."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from lightning_utilities import apply_to_collection
from torchmetrics.detection import IntersectionOverUnion, MeanAveragePrecision

from lightning_data_kit import exact_metrics
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, quiet_trainer


def detections(ids):
    """Boxes and masks that follow from the ids. Scores are tied, so that the order of the images matters."""
    found, truth = [], []
    for index in ids.tolist():
        for side, shift in ((found, index % 5), (truth, 0)):
            boxes = torch.tensor([[shift, 0.0, 8 + shift, 8], [2, 3, 9, 9 + shift]])[: 1 + index % 2]
            masks = torch.zeros(len(boxes), 16, 16, dtype=torch.bool)
            masks[:, :8, shift : 8 + shift] = True
            labels = torch.arange(len(boxes))
            side.append({"boxes": boxes, "masks": masks, "labels": labels, "scores": torch.ones(len(boxes))})
    return found, truth


def scores(ids):
    return (ids * 7 % 10) / 10, ids % 2


class Words(tm.Metric):
    """A user's own metric, with a list of strings, a tensor that grows, and a sum."""

    def __init__(self):
        super().__init__()
        self.add_state("words", [])
        self.add_state("seen", torch.tensor([]), "cat")
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, ids):
        self.words += map(str, ids.tolist())
        self.seen, self.total = torch.cat([self.seen, ids]), self.total + ids.sum()

    def compute(self):
        return {"words": " ".join(self.words), "squares": self.seen.square().sum(), "total": self.total}


def make_metrics():
    """Return each metric with the function that gives its inputs, or nothing for a batch that it skips."""

    def of_one_rank(inputs):
        return lambda ids: inputs(rare) if len(rare := ids[ids % 15 == 1]) else None

    together = tm.MetricCollection({"iou": IntersectionOverUnion(class_metrics=True), "map": MeanAveragePrecision()})
    return {
        "together": (together, detections),
        "masks": (MeanAveragePrecision(iou_type=("bbox", "segm")), detections),
        "wrapped": (tm.MultitaskWrapper({"a": IntersectionOverUnion()}), lambda i: [{"a": x} for x in detections(i)]),
        "auroc": (tm.AUROC("binary"), scores),
        "retrieval": (tm.retrieval.RetrievalMAP(), lambda ids: (*scores(ids), ids % 3)),
        "order": (tm.CatMetric(), lambda ids: [ids]),
        "sentences": (
            tm.text.CHRFScore(return_sentence_level_score=True),
            lambda ids: ([f"a {index}" for index in ids.tolist()], [["a 1"]] * len(ids)),
        ),
        "own": (Words(), lambda ids: [ids]),
        "rare boxes": (MeanAveragePrecision(iou_type="segm"), of_one_rank(detections)),
        "rare classes": (
            tm.AUROC("multiclass", num_classes=3),
            of_one_rank(lambda ids: (torch.eye(3), torch.arange(3))),
        ),
    }


def update(metrics, ids):
    for metric, inputs in metrics.values():
        if arguments := inputs(ids):
            metric.update(*arguments)


def plain(result):
    return apply_to_collection(result, torch.Tensor, lambda value: value.double().round(decimals=5).tolist())


def compute(metrics):
    return {name: plain(metric.compute()) for name, (metric, _) in metrics.items()}


class Scoring(pl.Callback):
    """Makes its metrics late, and keeps them where no search of the model finds them."""

    def __init__(self):
        self.metrics, self.results = {}, []

    def on_train_batch_end(self, trainer, model, outputs, batch, *_):
        if trainer.training not in self.metrics:
            self.metrics[trainer.training] = make_metrics()
        update(self.metrics[trainer.training], batch["id"])

    def on_train_epoch_end(self, trainer, model):
        self.results.append(compute(self.metrics.pop(trainer.training)))

    on_validation_batch_end = on_test_batch_end = on_train_batch_end
    on_validation_epoch_end = on_test_epoch_end = on_train_epoch_end


class Keeping(Model):
    """Has metrics that are only computed once the Trainer has returned."""

    def __init__(self):
        super().__init__()
        self.precision, self.others = MeanAveragePrecision(), {"iou": [IntersectionOverUnion()]}

    def test_step(self, batch):
        self.precision.update(*detections(batch["id"]))
        self.others["iou"][0].update(*detections(batch["id"]))


def scored(devices):
    model, scoring = Keeping(), Scoring()
    trainer = quiet_trainer(devices=devices, max_epochs=1, callbacks=scoring)
    trainer.fit(model, Numbers(21, val=list(range(10, 21)), global_batch_size=5))
    trainer.test(model, Numbers(21, val=None, test=list(range(13)), global_batch_size=5), verbose=False)
    return [*scoring.results, plain(model.others["iou"][0].compute()), plain(model.precision.compute())]


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_in_training_validation_and_test():
    alone = scored(1)
    assert len(alone) == 5 and 0.1 < alone[-1]["map"] < 0.9
    for results in run_ranks(lambda: scored(3), 3):
        assert results == alone


def test_in_a_plain_loop():
    def run(distributed=True):
        if distributed:
            torch.distributed.init_process_group("gloo")
        metrics = make_metrics()
        del metrics["order"], metrics["sentences"]  # they would be rank by rank
        for batch in Numbers(30, val=list(range(7)), global_batch_size=4).loader("val"):
            update(metrics, batch["id"])
        with exact_metrics():
            return compute(metrics)

    assert run_ranks(run, 2) == [run(False)] * 2
