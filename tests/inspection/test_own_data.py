import shutil

import PIL.Image
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import Resize, ToTensor

from lightning_data_kit import DatasetDataModule, StreamDataModule
from tests.helpers import Numbers


def test_a_subclass_of_the_base(found):
    module = Numbers(batch_size=4)
    assert not found(module)
    assert module.preview(step=1).info["text"].splitlines()[1].split()[1] == str(module.batch_at(0, 1)["id"][0].item())


def test_an_input_on_both_sides(found):
    inputs, labels = torch.rand(50, 4, generator=torch.Generator().manual_seed(0)), torch.arange(50) % 2
    inputs[45] = inputs[2]
    findings = found(DatasetDataModule(TensorDataset(inputs, labels), val=range(40, 50)))
    assert {kind: it.places[0].text for kind, it in findings.items()} == dict.fromkeys(
        ["leak", "conflicting_labels"], "sample 45 and sample 2"
    )
    assert not found(DatasetDataModule([(number % 3, 0) for number in range(100)]))


def test_numbers_and_labels_hide_no_copy_and_make_none(found):
    rows = [{"text": f"review {number % 45}", "label": number % 2, "idx": number} for number in range(50)]
    assert found(DatasetDataModule(rows, val=range(40, 50)))["leak"].ids == [45, 46, 47, 48, 49]
    assert not found(DatasetDataModule([(item % 60, item) for item in range(100)]))


def test_images_with_gaps_are_not_all_alike(found):
    images = torch.rand(30, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    images[:, :, 0, 0] = torch.nan
    assert not found(DatasetDataModule(TensorDataset(images)))


def test_an_image_folder(shapes, found):
    for number in range(20):
        (folder := shapes / "set" / ("even", "odd")[number % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / f"images/{number:05d}.jpg", folder)
    PIL.Image.open(folder / "00001.jpg").resize((99, 99)).save(folder / "big.jpg")
    (shapes / "set/even/00000.jpg").write_text("?")
    dataset, transforms = ImageFolder(shapes / "set"), [Resize((32, 32)), ToTensor()]
    module = DatasetDataModule(dataset, val=[5, 20], train_transforms=transforms, eval_transforms=transforms)
    report = module.check()
    assert [(it.kind, it.ids) for it in report.findings] == [("unreadable", [0]), ("near_leak", [20])]
    assert report.classes.labels == ["even", "odd"]
    assert module.preview("val").size == (2 * 262 + 6, 286)
    assert "refused" in found(DatasetDataModule(dataset, val=[5, 20]))  # Pillow images make no batch


def test_streams(found):
    def stream(numbers):
        return lambda: ({"x": torch.tensor([number / 2]), "label": number % 2} for number in numbers)

    module = StreamDataModule(stream(range(60)), val=stream(range(58, 70)), batch_size=4, shuffle=False)
    assert found(module)["leak"].places[1].text == "sample 1 of val and sample 59 of train"
    assert module.preview(step=1).info["text"].splitlines()[1].split() == ["0", "2", "0"]
    assert not found(StreamDataModule(stream(range(1 << 60)), steps_per_epoch=3))
