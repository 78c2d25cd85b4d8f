"""A torchvision detector, from Python and from YAML, in one process and in two."""

import math

import pandas as pd
import pytest

from examples import demo, detection, detection_widerface
from lightning_data_kit import Augment, DetectionDataModule, toy
from lightning_data_kit.testing import run_ranks
from tests.helpers import quiet_trainer

REAL = {"raccoon": ("raccoon/raccoon_labels.csv", 200, 2), "bccd": ("bccd/test.csv", 364, 4)}
VALIDATE = "--trainer.val_check_interval=2"


def from_yaml(root, table, folder, devices, *more):
    arguments = ["fit", f"--config={root}/examples/detection.yaml", f"--data.annotations={table}", *more]
    arguments += [f"--trainer.default_root_dir={folder}", "--trainer.accelerator=cpu", f"--trainer.devices={devices}"]
    run = detection.main([*arguments, "--trainer.max_steps=2", "--trainer.limit_val_batches=1", VALIDATE])
    assert 0 <= run.trainer.callback_metrics["map"] <= run.trainer.callback_metrics["map_50"] <= 1
    return run.model.hparams.num_classes, float(run.trainer.callback_metrics["loss"])


def from_python(table, devices):
    data = DetectionDataModule(table, image_size=96, batch_size=4, train_transforms=Augment(hflip=0.5))
    trainer = quiet_trainer(devices=devices, max_steps=2, limit_val_batches=1)
    trainer.fit(detection.Detector(data.num_classes), datamodule=data)
    return len(data.indices("train")) + len(data.indices("val")), float(trainer.callback_metrics["loss"])


def test_the_demo(tmp_path):
    assert math.isfinite(demo.main(tmp_path, pictures=12, epochs=1)["loss"])
    assert (tmp_path / "batch.png").stat().st_size > 10_000


def test_other_libraries_transforms_in_yaml(tmp_path, pytestconfig):
    transforms = """--data.train_transforms=[
        {class_path: albumentations.RandomCrop, init_args: {height: 40, width: 40}},
        {class_path: albumentations.Compose, init_args: {transforms: [{class_path: albumentations.HorizontalFlip}]}},
        {class_path: torchvision.transforms.v2.ColorJitter, init_args: {brightness: 0.2}},
        {class_path: lightning_data_kit.Augment, init_args: {scale: [0.9, 1.1]}}]"""
    assert from_yaml(pytestconfig.rootpath, toy.shapes(tmp_path, 20, 64), tmp_path, 1, transforms)[0] == 4
    module = DetectionDataModule.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")))
    assert [type(t).__name__ for t in module.train_transforms] == ["RandomCrop", "Compose", "ColorJitter", "Augment"]


def test_a_subclass_that_reads_its_own_format(tmp_path, pytestconfig):
    table = pd.read_csv(toy.shapes(tmp_path, 20, 64))
    lines = ["00000.jpg", "0", "0 0 0 0 0 0 0 0 0 0"]
    for name, rows in table[table["filename"] != "00000.jpg"].groupby("filename"):
        faces = [f"{x} {y} {right - x} {bottom - y} 0 0 0 0 0 0 " for _, _, x, y, right, bottom in rows.to_numpy()]
        lines += [name, str(len(faces) + 2), *faces, "1 1 9 9 2 0 0 0 0 0", "1 1 9 9 0 0 0 1 0 0"]
    (labels := tmp_path / "faces.txt").write_text("\n".join(lines))
    arguments = [f"--config={pytestconfig.rootpath}/examples/detection.yaml", f"--data.annotations={labels}"]
    arguments += [f"--data.images={tmp_path}/images", "--data.most_blurred=1", "--trainer.accelerator=cpu"]
    run = detection_widerface.main(
        ["fit", *arguments, f"--trainer.default_root_dir={tmp_path}", "--trainer.max_steps=1"]
    )
    assert run.datamodule.classes[1:] == ["face"]
    source = run.datamodule.read(labels)
    assert (len(source), len(source.boxes)) == (20, (table["filename"] != "00000.jpg").sum())


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("table", "images", "classes"), REAL.values(), ids=REAL)
def test_real_data(real_data, pytestconfig, tmp_path, table, images, classes, devices):
    root = pytestconfig.rootpath

    def train():
        return from_python(real_data / table, devices), from_yaml(root, real_data / table, tmp_path, devices)

    for python, yaml in run_ranks(train, devices):
        assert (python[0], yaml[0]) == (images, classes)
        assert math.isfinite(python[1] + yaml[1])
