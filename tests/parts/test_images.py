import functools
import shutil
import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_data_kit import (
    Augment,
    DataError,
    DetectionDataModule,
    ImageClassificationDataModule,
    Part,
    SegmentationDataModule,
    Tiles,
    write_shards,
)
from lightning_data_kit.engine.input_files import find_input
from lightning_data_kit.storage.files import Location
from lightning_data_kit.testing import check_datamodule
from tests.parts import data

QUICK = {"image_size": 32, "num_workers": 0}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, _):
        return self.weight * batch.images.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def parts(tmp_path):
    return [
        Part(*data.csv_boxes(tmp_path / "a"), label_map={"van": "truck"}),
        Part(*data.coco(tmp_path / "b"), label_map={"auto": "car"}),
    ]


def held_out(dm):
    return sorted(name for batch in dm.val_dataloader() for name in batch.names)


def test_boxes_of_several_formats_share_one_class_list(parts):
    dm = DetectionDataModule(parts, label_map={"truck": "lorry"}, val=None, shuffle=False, batch_size=30, **QUICK)
    assert dm.classes == ["__background__", "car", "lorry", "person"]
    assert dm.part_names == ["boxes.csv", "coco.json"]
    (batch,) = dm.train_dataloader()
    assert batch.ids.tolist() == list(range(30))
    assert batch.parts.tolist() == [0] * 20 + [1] * 10
    for name, part, image, target in zip(batch.names, batch.parts, batch.images, batch.targets, strict=True):
        number = int(name.split(": ")[1].removesuffix(".png"))
        assert dm.classes[target["labels"].item()] == [["car", "lorry"], ["car", "person"]][part][number % 2]
        pixels = (image[:, batch.pixel_mask[0]] * 255).round().T.reshape(24, 32, 3).numpy()
        assert np.array_equal(pixels[..., ::-1], data.picture(100 * int(part) + number))
    assert len({int(target["image_id"]) for target in batch.targets}) == 30


def test_each_part_is_split_as_it_is_alone(parts):
    alone = [DetectionDataModule(part.data, part.images, **QUICK).indices("val") for part in parts]
    assert DetectionDataModule(parts, **QUICK).indices("val").tolist() == [*alone[0], *(alone[1] + 20)]


def test_a_part_keeps_the_validation_split_that_it_declares(parts, tmp_path):
    parts = [Part(data.yolo(tmp_path / "c")), *parts]
    dm = DetectionDataModule(parts, **QUICK)
    assert dm.indices("val")[:3].tolist() == [6, 7, 8] and dm.indices("train")[:6].tolist() == list(range(6))
    assert next(iter(dm.val_dataloader())).parts.tolist() == [0] * 3 + [1] * 4 + [2] * 2
    assert len(DetectionDataModule(parts, val=None, **QUICK).indices("train")) == 36


@pytest.mark.parametrize("was_alone", [False, True])
def test_a_checkpoint_keeps_what_was_held_out_when_parts_grow_move_and_are_added(parts, tmp_path, was_alone):
    settings = {"classes": ["car", "truck", "van", "person"], **QUICK}
    first = DetectionDataModule(*((parts[0].data, parts[0].images) if was_alone else (parts,)), **settings)
    before, state = {f"boxes.csv: {name}" if was_alone else name for name in held_out(first)}, first.state_dict()
    data.csv_boxes(tmp_path / "a", count=60)
    grown = shutil.move(parts[0].data, tmp_path / "a" / "grown.csv")
    new = Part(*data.csv_boxes(tmp_path / "c", count=25, first=700), name="new")
    dm = DetectionDataModule([new, parts[1], Part(grown, parts[0].images, label_map={"van": "truck"})], **settings)
    dm.load_state_dict(state)
    now = {name.replace("grown", "boxes") for name in held_out(dm)}
    assert {name for name in now if name.startswith("boxes" if was_alone else ("boxes", "coco"))} == before
    assert sum(name.startswith("new") for name in now) == 5


def test_a_part_as_held_out_data_has_its_own_images_and_labels(parts):
    first, second = parts
    dm = DetectionDataModule(
        first.data, first.images, classes=["car", "van", "person"], val=second, val_sets={"night": second}, **QUICK
    )
    for loader in dm.val_dataloader().values():
        (batch,) = loader
        assert [dm.classes[target["labels"].item()] for target in batch.targets] == ["car", "person"] * 5


def test_check_finds_copies_across_parts(tmp_path):
    first, second = data.csv_boxes(tmp_path / "a"), data.coco(tmp_path / "b", count=20, first=3)
    assert "leak" in [it.kind for it in DetectionDataModule([Part(*first), Part(*second)], **QUICK).check().findings]
    apart = DetectionDataModule([Part(*first), Part(*data.coco(tmp_path / "c"))], stratify=True, **QUICK).check()
    assert not [it for it in apart.findings if it.severity == "error"]


def test_a_file_on_both_sides_is_refused(parts, tmp_path):
    again = Part(data.coco(tmp_path / "c", count=20)[0], parts[0].images)
    with pytest.raises(DataError, match="holds out what"):
        DetectionDataModule([parts[0], again], val=[0], **QUICK).setup()


def test_mosaics_take_no_partner_from_a_part_without_weight(parts):
    weighted = [Part(part.data, part.images, weight) for part, weight in zip(parts, (0, 1), strict=True)]
    dm = DetectionDataModule(weighted, train_transforms=Augment(mosaic=1.0), **QUICK)
    seen = {dm.classes[it] for batch in dm.train_dataloader() for own in batch.targets for it in own["labels"]}
    assert seen == {"auto", "person"}


def test_refusals(parts):
    with pytest.raises(DataError, match="tiles cannot"):
        DetectionDataModule(parts, tiles=Tiles(16))
    with pytest.raises(DataError, match=r"part 'boxes\.csv'.*'vna'"):
        DetectionDataModule([Part(parts[0].data, parts[0].images, label_map={"vna": "car"})]).setup()
    with pytest.raises(DataError, match="no argument 'wieght'"):
        DetectionDataModule([{"data": "a.csv", "wieght": 1}])


@pytest.mark.parametrize("form", ["objects", "plain", "class_path"])
def test_yaml_and_load_from_checkpoint(parts, tmp_path, form, monkeypatch):
    settings = {"max_epochs": 1, "logger": False, "enable_progress_bar": False, "default_root_dir": str(tmp_path)}
    settings |= {"limit_val_batches": 0, "accelerator": "cpu"}
    if form == "objects":
        (trainer := pl.Trainer(**settings)).fit(Model(), datamodule=(dm := DetectionDataModule(parts, **QUICK)))
    else:
        listed = [{"data": str(it.data), "images": str(it.images), "label_map": it.label_map} for it in parts]
        if form == "class_path":
            listed = [{"class_path": "lightning_data_kit.Part", "init_args": it} for it in listed]
        (tmp_path / "run.yaml").write_text(yaml.dump({"trainer": settings, "data": {"annotations": listed, **QUICK}}))
        monkeypatch.setattr(sys, "argv", ["train.py"])
        cli = LightningCLI(Model, DetectionDataModule, args=["fit", "--config", str(tmp_path / "run.yaml")])
        trainer, dm = cli.trainer, cli.datamodule
    again = DetectionDataModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert again.classes == dm.classes == ["__background__", "car", "person", "truck"]
    assert held_out(again) == held_out(dm)


def segmentation_parts(root):
    return [
        Part(data.mask_shards(root / "a", 1)),
        Part(*data.mask_folders(root / "b", 7), label_map={7: "person"}),
        Part(*data.coco(root / "c"), label_map={"auto": "road", "person": None}),
    ]


def test_masks_of_shards_folders_and_annotations(tmp_path):
    parts = segmentation_parts(tmp_path)
    dm = SegmentationDataModule(parts, classes=["background", "road", "person"], val=None, num_workers=0)
    (batch,) = dm.train_dataloader()
    assert [batch.masks[batch.parts == part].unique().tolist() for part in range(3)] == [[1], [2], [0, 1, 255]]
    assert dm.class_frequencies()[2] == pytest.approx(7680 / (30 * 768 - 500))
    assert not [it for it in dm.check().findings if it.severity == "error"]
    with pytest.raises(DataError, match=r"Pass classes="):
        SegmentationDataModule([parts[0], parts[2]]).setup()


def test_classes_of_masks_are_found_in_all_parts(tmp_path):
    files = [Part(data.mask_shards(tmp_path / "a", 1)), Part(*data.mask_folders(tmp_path / "b", 2))]
    assert SegmentationDataModule(files).num_classes == 3
    first, second = data.coco(tmp_path / "c"), data.coco(tmp_path / "d", first=900, classes=("dog", "car"))
    dm = SegmentationDataModule([Part(*first, label_map={"auto": "car"}), Part(*second)], val=None, num_workers=0)
    assert dm.classes == ["background", "car", "person", "dog"]
    (batch,) = dm.train_dataloader()
    assert [batch.masks[batch.parts == part].unique().tolist() for part in range(2)] == [[0, 1, 2], [0, 1, 3]]


def test_class_folders(tmp_path):
    data.class_folders(tmp_path / "b" / "train", ["kitten", "owl", "junk"], first=600)
    data.class_folders(tmp_path / "b" / "val", ["kitten", "owl", "junk"], count=1, first=700)
    second = Part(tmp_path / "b", label_map={"kitten": "cat", "junk": None})
    dm = ImageClassificationDataModule([Part(data.class_folders(tmp_path / "a", ["cat", "dog"])), second], **QUICK)
    assert dm.classes == ["cat", "dog", "owl"]
    for loader, count in ((dm.train_dataloader(), 18), (dm.val_dataloader(), 4)):
        (batch,) = loader
        assert len(batch.ids) == count
        for name, label in zip(batch.names, batch.labels, strict=True):
            assert f"{dm.classes[label]}/" in name.replace("kitten", "cat")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", ["detection", "segmentation"])
def test_contract(parts, tmp_path, kind):
    if kind == "detection":
        check_datamodule(functools.partial(DetectionDataModule, parts, image_size=32, test=0.2), world_sizes=(2, 3))
    else:
        parts, classes = segmentation_parts(tmp_path / "masks"), ["background", "road", "person"]
        check_datamodule(functools.partial(SegmentationDataModule, parts, classes=classes), world_sizes=())


def test_instance_masks_and_workers(tmp_path):
    parts = [Part(*data.coco(tmp_path / "a"), weight=1), Part(*data.coco(tmp_path / "b", 4, 900, ("dog", "auto")), 1)]
    settings = {"targets": ["masks"], "image_size": 32, "aspect_grouping": True, "normalize": "fit", "batch_size": 4}
    here, there = (list(DetectionDataModule(parts, num_workers=n, **settings).train_dataloader()) for n in (0, 1))
    for own, other in zip(here, there, strict=True):
        assert torch.equal(own.images, other.images) and torch.equal(own.parts, other.parts)
        assert [int(target["masks"].sum()) for target in own.targets] == [100] * len(own.ids)


def test_boxes_in_shards_beside_a_table(parts, tmp_path):
    labels = {"boxes": [[1, 1, 9, 9]], "labels": ["bus"]}
    write_shards(({"__key__": str(n), "png": data.picture(n + 800), "json": labels} for n in range(10)), tmp_path / "s")
    dm = DetectionDataModule([parts[0], tmp_path / "s"], box_format="xyxy", sampler="repeat_factor", **QUICK)
    (batch,) = dm.val_dataloader()
    assert [dm.classes[own["labels"].item()] == "bus" for own in batch.targets] == batch.parts.bool().tolist()
    assert "8 of s" in str(dm) and dm.preview().width


def test_predictions_need_no_part_and_replace_none(parts, tmp_path):
    state = (dm := DetectionDataModule(parts, **QUICK)).state_dict()
    assert find_input(dm, *entry_of(parts[1].data), of_images=True)[0] == "data"
    shutil.rmtree(tmp_path / "b")
    (dm := DetectionDataModule(parts, predict=parts[0].images, **QUICK)).load_state_dict(state)
    assert [len(batch.ids) for batch in dm.predict_dataloader()] == [20]


def entry_of(path):
    location = Location.of(path)
    return location, [location.info()._replace(name=str(path))]


def test_folds_and_sets_beside_parts(parts, tmp_path):
    night = Part(*data.coco(tmp_path / "c", first=900), label_map={"auto": "car"})
    dm = DetectionDataModule(parts, folds=2, val_sets={"night": night}, **QUICK)
    assert sorted(np.concatenate([fold.indices("val") for fold in dm.each_fold()])) == list(range(30))
    assert [len(next(iter(loader)).ids) for loader in dm.val_dataloader().values()] == [15, 10]
    assert not [it for it in dm.check().findings if it.severity == "error"]


def test_a_part_of_masks_as_held_out_data(tmp_path):
    masks, images = data.mask_folders(tmp_path / "a", 1)
    val = Part(*data.mask_folders(tmp_path / "b", 7, first=900), label_map={7: "road"})
    dm = SegmentationDataModule(images=images, masks=masks, classes=["sky", "road"], val=val, num_workers=0)
    assert next(iter(dm.val_dataloader())).masks.unique().tolist() == [1]


@pytest.mark.parametrize(("task", "channels"), [("binary", 1), ("multilabel", 3)])
def test_other_tasks_of_masks(tmp_path, task, channels):
    parts = [Part(*data.coco(tmp_path / "a")), Part(*data.coco(tmp_path / "b", 4, 900, ("dog", "auto")))]
    if task == "binary":
        parts = [Part(data.mask_shards(tmp_path / "c", 1)), Part(*data.mask_folders(tmp_path / "d", 0))]
    dm = SegmentationDataModule(parts, task=task, val=None, shuffle=False, num_workers=0)
    (batch,) = dm.train_dataloader()
    assert batch.masks.shape[1] == dm.num_classes == len(dm.class_frequencies()) == channels
    if task == "binary":
        assert batch.masks.mean((1, 2, 3)).tolist() == (1 - batch.parts).tolist()
    else:
        found = [dm.classes[at] for at in batch.masks.sum((2, 3)).argmax(1)]
        assert found == ["auto", "person"] * 5 + ["dog", "auto"] * 2
