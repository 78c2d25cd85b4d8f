"""Splits, evaluation's crop, mixing, views, and what is drawn, checked, saved and written."""

import functools
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import timm
import torch
from torchvision.transforms import v2

from examples import classification as example
from lightning_data_kit import (
    Augment,
    DataError,
    ImageClassificationDataModule,
    ImageDataModule,
    PredictionWriter,
    ResumeError,
)
from lightning_data_kit.testing import check_datamodule, run_ranks
from lightning_data_kit.vision import drawing, sources
from tests.classification.pictures import CLASSES, class_folders, labels_by_name, module, shown_classes, write
from tests.helpers import quiet_trainer
from tests.kinds import Watcher

MIXING = Augment.imagenet(mixup=0.4, cutmix=0.4)
DINO = [
    {"count": 2, "transforms": Augment.imagenet(crop=(0.4, 1.0))},
    {"count": 3, "image_size": 8, "transforms": Augment.imagenet(crop=(0.05, 0.4))},
]


@pytest.fixture
def pets(tmp_path):
    return class_folders(tmp_path / "pets")


def test_stratify_and_the_balanced_sampler(tmp_path):
    class_folders(tmp_path, CLASSES[:2], each=10)
    class_folders(tmp_path, CLASSES[:1], each=80, first=10)
    dm = module(tmp_path, stratify=True, sampler="balanced", batch_size=80, train_transforms=Augment(mixup=1.0))
    assert np.bincount(list(labels_by_name(dm, "val").values())).tolist() == [18, 2]
    assert torch.cat([dm.batch_at(epoch, 0).labels for epoch in range(4)])[:, 1].mean() == pytest.approx(0.5, abs=0.1)


def test_label_map_merges_and_drops_without_moving_a_sample(pets):
    plain, mapped = module(pets), module(pets, label_map={"bird": None, "dog": "ape"})
    assert mapped.classes == ["cat", "ape"]
    for split in ("train", "val"):
        assert labels_by_name(mapped, split) == {name: n - 1 for name, n in labels_by_name(plain, split).items() if n}


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (259, 256), (224, 224), (90, 131), (1201, 803)])
@pytest.mark.parametrize("crop_pct", [0.875, 0.95, 1.0])
def test_evaluation_crops_as_torchvision_does(tmp_path, size, crop_pct):
    coarse = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    (image := PIL.Image.fromarray(coarse).resize(size[::-1], PIL.Image.BICUBIC)).save(tmp_path / "a.png")
    steps = [v2.Resize(int(224 / crop_pct)), v2.CenterCrop(224)]
    expected = v2.functional.pil_to_tensor(v2.Compose(steps)(image)).float()
    (batch,) = module(None, predict=tmp_path, image_size=224, crop_pct=crop_pct).predict_dataloader()
    assert (batch.images[0] * 255 - expected).abs().mean() < 1.3  # a shift of one pixel gives more than 3


@pytest.mark.parametrize(("interpolation", "crop_pct"), [("bilinear", 0.875), ("bicubic", 0.875), ("bicubic", 0.95)])
def test_evaluation_can_give_the_very_pixels_of_timm(tmp_path, interpolation, crop_pct):
    rng = np.random.default_rng(0)
    for number, size in enumerate([(224, 224), (256, 259), *rng.integers(50, 700, (8, 2))]):
        PIL.Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(tmp_path / f"{number}.jpg")
    theirs = timm.data.create_transform(224, interpolation=interpolation, crop_pct=crop_pct)
    expected = torch.stack([theirs(PIL.Image.open(path)) for path in sorted(tmp_path.iterdir())])
    options = {"image_size": 224, "crop_pct": crop_pct, "normalize": "imagenet", "target": False}
    dm = module(tmp_path, val=tmp_path, **options)
    assert not torch.allclose(next(iter(dm.val_dataloader())).images, expected, atol=1e-5)
    dm.eval_interpolation = interpolation
    for _ in ("decoded", "cached"):
        assert torch.allclose(next(iter(dm.val_dataloader())).images, expected, atol=1e-5)


@pytest.mark.parametrize("augment", [Augment(mixup=1.0, mixup_alpha=1.0), Augment(cutmix=1.0), MIXING])
def test_soft_labels_are_the_shares_of_the_pixels(pets, augment):
    dm = module(pets, train_transforms=augment, global_batch_size=24)
    images, labels = whole = dm.batch_at(0, 0)
    assert labels.shape == (24, 3) and labels.dtype == torch.float32 and (labels.max(1).values < 0.95).sum() > 3
    assert torch.allclose(labels.sum(1), torch.ones(24))
    assert torch.allclose(labels @ torch.arange(3.0), shown_classes(images), atol=0.01)
    for rank in range(3):
        own = dm.batch_at(0, 0, rank=rank, world_size=3)
        assert torch.equal(own.images, whole.images[rank::3]) and torch.equal(own.labels, labels[rank::3])
    assert next(iter(dm.val_dataloader())).labels.dtype == torch.int64


def test_max_side_shrinks_what_training_decodes_and_moves_no_crop(pets):
    whole, capped = (module(pets, train_transforms=Augment.imagenet(), max_side=side) for side in (None, 12))
    assert capped.train_dataloader().assembler.pipeline.working_size((20, 24)) == (10, 12)
    assert np.allclose(whole.batch_at(0, 0).matrix(0), capped.batch_at(0, 0).matrix(0))


def test_labels_stay_vectors_after_mixing_ends(pets):
    images, labels = module(pets, train_transforms=Augment(cutmix=1.0, mix_until=1)).batch_at(1, 0)
    assert torch.equal(labels, torch.eye(3)[shown_classes(images).round().long()])


def test_regression_targets_are_mixed(pets):
    rows = pd.DataFrame([(f"{name}/{n}", label + 0.5) for label, name in enumerate(CLASSES) for n in range(10)])
    images, labels = module(rows, pets, "1", train_transforms=MIXING).batch_at(0, 0)
    assert torch.allclose(labels - 0.5, shown_classes(images), atol=0.01)


def test_torchvision_transforms(pets):
    flips = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), MIXING, v2.RandomVerticalFlip()]
    for options in ({"train_transforms": flips}, {"batch_transforms": v2.MixUp(num_classes=3)}):
        images, labels = module(pets, **options).batch_at(0, 0)
        assert torch.allclose(labels @ torch.arange(3.0), shown_classes(images), atol=0.01)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train_transforms": Augment(mosaic=1.0)}, "cannot mix"),
        ({"train_transforms": MIXING, "target": False}, "cannot mix"),
        ({"train_transforms": MIXING, "views": 2}, "share its label"),
        ({"views": 2, "batch_transforms": v2.MixUp(num_classes=3)}, "changes the labels"),
        ({"views": DINO, "train_transforms": Augment(hflip=0.5)}, "would not be run"),
        ({"views": [{"size": 8}]}, "image_size"),
        ({"views": 0}, "from 1 up"),
        ({"views": [v2.Normalize([0.5], [0.5])]}, "normalize="),
        ({"views": [{}, Augment(hflip=0.5)], "train_transforms": v2.Normalize([0.5], [0.5])}, "only some of the views"),
        ({"crop_pct": 0.875, "resize": "stretch"}, "cover"),
        ({"crop_pct": 256}, "at most 1"),
        ({"task": "regression"}, "contradicts"),
        ({"target": "label"}, "for tables"),
    ],
)
def test_arguments_that_cannot_work_are_refused(pets, options, words):
    with pytest.raises(DataError, match=words):
        module(pets, **options).batch_at(0, 0)


def test_other_datamodules_refuse_cutmix():
    samples = [{"image": np.zeros((8, 8, 3), np.uint8), "boxes": [[1, 1, 5, 5]], "labels": [1]}] * 5
    with pytest.raises(DataError, match="ImageClassificationDataModule"):
        ImageDataModule(samples, image_size=8, train_transforms=Augment(cutmix=1.0), num_workers=0).batch_at(0, 0)


def test_views_come_from_one_decode(pets, monkeypatch):
    dm, decode, decoded = module(pets, views=DINO, cache=False, batch_size=6), sources.decode, []
    loader = dm.train_dataloader()
    loader.batch_at(0, 1)
    monkeypatch.setattr(sources, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    views, labels = batch = loader.batch_at(0, 0)
    assert len(decoded) == 6 and [view.shape for view in views] == [(6, 3, 16, 16)] * 2 + [(6, 3, 8, 8)] * 3
    assert all(torch.equal(shown_classes(view).round().long(), labels) for view in views)
    assert not torch.equal(views[0], views[1]) and not torch.equal(views[2], views[3])
    assert [view.dtype for view in batch.cast(torch.bfloat16).images] == [torch.bfloat16] * 5
    assert next(iter(dm.val_dataloader())).images.shape == (6, 3, 16, 16)


def test_views_without_labels_do_not_share_their_pixels(pets):
    def brighter(sample):
        sample["image"][..., 0] += 10
        return sample

    (first, second), labels = batch = module(pets / "cat", views=2, train_transforms=brighter).batch_at(0, 0)
    assert labels is None and first[:, 0].mean() * 255 == second[:, 0].mean() * 255 == pytest.approx(130)
    assert {name: len(own) for name, own in batch.to_transformers().items()} == {"pixel_values": 16}


def test_views_with_batch_transforms_and_an_own_collate(pets):
    class Own(ImageClassificationDataModule):
        def collate(self, samples):
            return super().collate(samples[::-1])

    dm = Own(pets, views=2, image_size=16, num_workers=0, batch_transforms=v2.ColorJitter(0.5), normalize="imagenet")
    batch = dm.batch_at(0, 0)
    assert batch.names == module(pets).batch_at(0, 0).names[::-1] and not torch.equal(*batch.images)


def test_to_transformers(pets):
    batch = module(pets).batch_at(0, 0)
    assert batch.to_transformers() == {"pixel_values": batch.images, "labels": batch.labels}


@pytest.mark.parametrize("options", [{}, {"train_transforms": MIXING}, {"views": DINO}])
def test_previews_have_class_names(pets, monkeypatch, options):
    sheet, captions = drawing.sheet, []
    monkeypatch.setattr(drawing, "sheet", lambda images, own: captions.extend(own) or sheet(images, own))
    assert module(pets, **options).preview().width > 256
    assert captions and sum(own.partition("/")[0] in own.partition("[")[2] for own in captions) > 0.8 * len(captions)


@pytest.mark.parametrize("options", [{}, {"train_transforms": MIXING}, {"views": DINO}])
def test_check(pets, tmp_path, options):
    class_folders(tmp_path / "val", CLASSES[:2], each=1, first=50)
    shutil.copy(pets / "cat" / "3.png", tmp_path / "val" / "cat" / "copy.png")
    (pets / "dog" / "0.png").write_bytes(b"broken")
    report = module(pets, val=tmp_path / "val", **options).check()
    assert {"unreadable", "leak", "missing_class"} <= {finding.kind for finding in report.findings}
    assert report.classes.labels == CLASSES and report.samples == {"train": 30, "val": 3}


class Reader(Watcher):
    def __init__(self, answer=None):
        super().__init__()
        self.answer = answer

    def predict_step(self, batch):
        return self.answer(shown_classes(batch.images).round().long())


def checkpoint_of(dm, path):
    (trainer := quiet_trainer(max_steps=1)).fit(Watcher(), dm)
    trainer.save_checkpoint(path)
    return path


def test_a_checkpoint_keeps_its_classes_and_what_it_held_out(pets, tmp_path):
    dm = module(pets, views=DINO)
    held_out, path = set(labels_by_name(dm, "val")), checkpoint_of(dm, tmp_path / "a.ckpt")
    for number in range(100, 120):
        write(pets / "bird" / f"{number}.png", 0, number)
    moved = min(held_out)
    (pets / moved).rename(pets / "dog" / "corrected.png")
    again = ImageClassificationDataModule.load_from_checkpoint(path)
    assert set(labels_by_name(again, "val")) == held_out - {moved} | {"dog/corrected.png"}
    assert len(again.batch_at(0, 0).images) == 5
    write(pets / "ant" / "0.png", 0, 200)
    with pytest.raises(DataError, match="not classes"):
        ImageClassificationDataModule.load_from_checkpoint(path).batch_at(0, 0)
    with pytest.raises(ResumeError, match="classes"):
        ImageClassificationDataModule.load_from_checkpoint(path, classes=CLASSES[::-1])


@pytest.mark.parametrize("answer", [lambda labels: labels, lambda labels: torch.eye(3)[labels]])
def test_predictions_are_written_by_name_without_the_training_data(pets, tmp_path, answer):
    path = checkpoint_of(module(pets), tmp_path / "a.ckpt")
    dm = ImageClassificationDataModule.load_from_checkpoint(path, predict=pets.rename(tmp_path / "new"))
    quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out.csv")]).predict(Reader(answer), dm)
    rows = pd.read_csv(tmp_path / "out.csv")
    assert len(rows) == 30 and rows["predicted_label"].tolist() == [name.partition("/")[0] for name in rows["name"]]


@pytest.mark.parametrize(
    ("columns", "answer", "expected"),
    [
        ({"tags": [["a", "b"], ["c"]]}, lambda labels: labels[:, None] >= torch.arange(3), {"predicted_labels": "a|b"}),
        ({"tags": [["a"], ["b"]]}, lambda labels: torch.ones(len(labels), 2), {"score_a": 1, "score_b": 1}),
        ({"age": [0.5, 1.5]}, lambda labels: labels + 0.25, {"predicted_age": 1.25}),
    ],
)
def test_predictions_of_other_tasks(pets, tmp_path, columns, answer, expected):
    dm = module(pd.DataFrame({"image": ["cat/0", "dog/0"], **columns}), pets, val=None, predict=[pets / "cat/1.png"])
    quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out.csv")]).predict(Reader(answer), dm)
    assert pd.read_csv(tmp_path / "out.csv").to_dict("records") == [{"id": 0, "name": "1.png", **expected}]


@pytest.mark.timeout(280)
@pytest.mark.parametrize("options", [{"train_transforms": MIXING}, {"views": DINO, "target": False}])
def test_the_contract(pets, options):
    make = functools.partial(module, pets, test=0.2, predict=pets / "cat", **options)
    check_datamodule(make, world_sizes=(2,))


@pytest.mark.timeout(200)
def test_the_example_learns(pets, tmp_path):
    def accuracy():
        arguments = {
            "config": example.__file__.replace(".py", ".yaml"),
            "trainer.default_root_dir": tmp_path,
            "trainer.logger": False,
            "trainer.enable_progress_bar": False,
            "trainer.accelerator": "cpu",
            "trainer.max_epochs": 15,
            "model.name": "test_vit",
            "data.data": pets,
            "data.image_size": 160,
            "data.global_batch_size": 8,
            "data.num_workers": 0,
        }
        cli = example.main(["fit", *(f"--{name}={it}" for name, it in arguments.items()), "--model.pretrained=false"])
        return cli.trainer.callback_metrics["val_accuracy"].item()

    assert run_ranks(accuracy, 1) == [1]
