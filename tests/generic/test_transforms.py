import collections
import types

import albumentations as A
import numpy as np
import PIL.Image
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, DataModule, DatasetDataModule, ImageDataModule, StreamDataModule
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.generic.single_image import call_v2

PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
FLIPPED = torch.from_numpy(PIXELS).flip(1).permute(2, 0, 1)
MASK = PIXELS[..., 0] % 5

FLIPS = {
    "v1": [v1.RandomHorizontalFlip(1), v1.PILToTensor()],
    "v2": v2.Compose([v2.RandomHorizontalFlip(1), v2.ToImage()]),
    "albumentations": A.Compose([A.HorizontalFlip(p=1), ToTensorV2()]),
    "Augment": [Augment(hflip=1), v2.ToImage()],
}


def transformed(sample, transforms, count=1):
    module = DatasetDataModule([sample] * count, val=None, train_transforms=transforms, collate_fn=list, num_workers=0)
    samples = [sample for batch in module.train_dataloader() for sample in batch]
    return samples[0] if count == 1 else samples


@pytest.mark.parametrize("library", FLIPS)
def test_an_image_transform_finds_the_image(library):
    picture = PIL.Image.fromarray(PIXELS)
    image, label = transformed((picture, 7), FLIPS[library])
    assert torch.equal(image, FLIPPED)
    assert label == 7
    row = transformed({"img": picture, "label": 7}, FLIPS[library])
    assert torch.equal(row["img"], FLIPPED)
    assert row["label"] == 7
    assert torch.equal(transformed(picture, FLIPS[library]), FLIPPED)


@pytest.mark.parametrize("library", ["v2", "albumentations", "Augment"])
def test_masks_and_boxes_move_with_the_image(library):
    picture = PIL.Image.fromarray(PIXELS)
    image, mask = transformed((picture, PIL.Image.fromarray(MASK)), FLIPS[library])
    assert torch.equal(image, FLIPPED)
    assert np.array_equal(mask, MASK[:, ::-1])
    _, target = transformed((picture, {"boxes": torch.tensor([[0.0, 0, 2, 3]]), "labels": [4]}), FLIPS[library])
    assert np.allclose(target["boxes"], [[4, 0, 6, 3]])


def test_v1_will_not_move_an_image_without_its_mask():
    with pytest.raises(DataError, match="without its 'mask'"):
        transformed((PIL.Image.fromarray(PIXELS), PIL.Image.fromarray(MASK)), FLIPS["v1"])


def test_an_image_is_not_moved_without_a_second_one():
    with pytest.raises(DataError, match=r"without its 'sample\[1\]'"):
        transformed((FLIPPED, FLIPPED), FLIPS["v2"])
    assert torch.equal(*transformed((FLIPPED, FLIPPED), lambda x, y: (x.flip(2), y.flip(2))))


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda: {"x": 0}, lambda sample: sample.update(x=sample["x"] + 1) or sample),
        (lambda: (torch.zeros(2), 7), lambda x: x.add_(1)),
        (lambda: (np.zeros(2), {"y": [0]}), lambda x, target: target["y"].append(1) or (x, target)),
    ],
    ids=["dict", "tensor", "nested"],
)
def test_a_function_that_works_in_place_leaves_the_dataset_alone(make, function):
    sample = make()
    assert len(set(map(content_digest, transformed(sample, function, count=80)))) == 1
    assert content_digest(sample) == content_digest(make())


@pytest.mark.parametrize("kind", [DatasetDataModule, StreamDataModule, ImageDataModule, DataModule])
def test_so_does_one_that_begins_to_work_in_place_late(kind):
    def make():
        return [{"image": PIXELS.copy(), "id": number, "more": {"x": torch.zeros(2)}} for number in range(80)]

    def late(sample):
        if sample["id"] > 60:
            sample["image"][:] = 0
            sample["more"]["x"].add_(1)
        return sample

    data = make()
    given = (lambda: data) if kind is StreamDataModule else data
    list(kind(given, val=None, shuffle=False, train_transforms=late, num_workers=0).train_dataloader())
    assert content_digest(data) == content_digest(make())


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda: PIL.Image.fromarray(PIXELS), lambda image: image.paste(0, (0, 0, 2, 2)) or image),
        (lambda: torch.ones(3, 4, 4), v2.Normalize([1] * 3, [1] * 3, inplace=True)),
        (lambda: collections.OrderedDict(x=torch.ones(2)), lambda row: row["x"].add_(1)),
        (lambda: types.SimpleNamespace(x=torch.ones(2)), lambda row: row.x.add_(1)),
    ],
    ids=["pillow", "v2", "mapping", "attributes"],
)
def test_samples_of_other_types_are_left_alone_too(make, function):
    sample = make()
    transformed((sample, 7), function)
    assert content_digest(getattr(sample, "x", sample)) == content_digest(getattr(make(), "x", make()))


def test_v2_gets_the_whole_of_a_sample_that_is_wrapped_for_it():
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 3]], format="XYWH", canvas_size=(4, 6))
    _, target = transformed((PIL.Image.fromarray(PIXELS), {"boxes": boxes}), FLIPS["v2"])
    assert (target["boxes"].tolist(), target["boxes"].format.name) == ([[4, 0, 2, 3]], "XYWH")


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: x * 2, ([2, 4, 6], 7)),
        (lambda x: x[:2], ([1, 2], 7)),
        (torch.nn.ReLU(), ([1, 2, 3], 7)),
        (torch.neg, ([-1, -2, -3], 7)),
        (lambda *items: (items[0] * 2, items[1] + 1), ([2, 4, 6], 8)),
        (lambda x, y: (x * 2, y + 1), ([2, 4, 6], 8)),
    ],
)
def test_a_function_gets_what_it_was_written_for(function, wanted):
    x, y = transformed((torch.tensor([1, 2, 3]), 7), function)
    assert (x.tolist(), y) == wanted


def test_a_function_may_make_a_dict_of_a_tuple_or_several_values_of_its_first_item():
    assert transformed(("text", 7), lambda x, y: {"x": x, "y": y}) == {"x": "text", "y": 7}
    assert transformed(("text", 7), lambda text: (text.upper(), text.title())) == (("TEXT", "Text"), 7)
    assert transformed(("a b", 7), str.split) == (["a", "b"], 7)
    assert transformed(("ab", 7), lambda text: {"input_ids": list(text.encode())}) == ({"input_ids": [97, 98]}, 7)


@pytest.mark.parametrize(
    "item", [FLIPPED, torch.ones(2), PIXELS, PIL.Image.fromarray(PIXELS), "text", [4, 5], 3.5], ids=type
)
@pytest.mark.parametrize(
    "function", [lambda s: (s[0] * 2, s[1]), lambda s: {"x": s[0], "y": s[1]}, lambda s: (lambda x, y: (x, y))(*s)]
)
def test_a_function_of_one_parameter_that_takes_a_tuple_apart_is_told_what_to_write(item, function):
    with pytest.raises(DataError, match="a parameter for each item"):
        transformed((item, 7), function)


def test_a_function_is_called_once_for_each_sample_and_its_own_error_is_shown():
    calls = []
    transformed(("text", 7), lambda text: calls.append(text) or [[text], [text]], count=5)
    assert calls == ["text"] * 5
    with pytest.raises(DataError, match="ZeroDivisionError"):
        transformed((0, 7), lambda x: x if isinstance(x, tuple) else 1 / x)


@pytest.mark.parametrize("views", [list, tuple, lambda pair: dict(enumerate(pair))])
def test_views_made_with_v2_take_the_place_of_the_image(views):
    flip = FLIPS["v2"]
    both, label = transformed((PIL.Image.fromarray(PIXELS), 7), lambda x: views([flip(x), flip(x)]))
    assert torch.equal(both[0], FLIPPED) and torch.equal(both[1], FLIPPED)
    assert label == 7


def test_a_function_of_the_first_item_does_not_flip_it_without_its_mask():
    flip = FLIPS["v2"]
    with pytest.raises(DataError, match="a parameter for each item"):
        transformed((FLIPPED, tv_tensors.Mask(MASK)), lambda x: flip(x))
    _, mask = transformed((FLIPPED, tv_tensors.Mask(MASK)), lambda image, mask: flip(image, mask))
    assert np.array_equal(mask, MASK[:, ::-1])


def test_a_function_of_the_first_item_has_its_own_generators_seeded():
    rng, noise = np.random.default_rng(), A.Compose([A.GaussNoise(p=1)])

    def noisy(x):
        return noise(image=x)["image"] + rng.random()

    data = [(np.full((4, 4, 3), 0.5, np.float32), 7)] * 4
    module = DatasetDataModule(data, val=None, batch_size=2, train_transforms=noisy, num_workers=0)
    assert torch.equal(list(module.train_dataloader())[1][0], module.batch_at(0, 1)[0])


def test_each_split_gets_its_own_transforms_and_the_hook_gets_whole_samples():
    class Hooked(DatasetDataModule):
        def augment(self, sample, rng):
            return sample[0], -sample[1]

    data = [(torch.zeros(()), 1)] * 10
    module = Hooked(data, train_transforms=lambda x: x + 1, eval_transforms=lambda x: x + 2, num_workers=0)
    got = {split: [field.unique().item() for field in next(iter(module.loader(split)))] for split in ("train", "val")}
    assert got == {"train": [1, -1], "val": [2, 1]}


class Twice(v2.Transform):
    def forward(self, image):
        return [image, image]


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomCrop(3, padding=1),
        v2.RandomResizedCrop(3),
        v2.RandomRotation(30),
        v2.ColorJitter(0.5, 0.5),
        v2.RandomHorizontalFlip(),
        v2.RandomChoice([v2.Pad(1), v2.Resize(2)]),
        v2.TrivialAugmentWide(),
        v2.FiveCrop(2),
        v2.ToDtype(torch.float32, scale=True),
        v2.ToPILImage(),
        v2.ClampBoundingBoxes(),
        v2.Lambda(np.array),
        Twice(),
        lambda image: (image, 1),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.parametrize(
    "image", [PIL.Image.fromarray(PIXELS), FLIPPED, tv_tensors.Image(FLIPPED)], ids=["Pillow", "tensor", "Image"]
)
def test_a_single_image_comes_out_as_from_torchvision(step, image):
    transform = v2.Compose([v2.Compose([v2.Pad(1), step]), v2.ToImage(), v2.RandomCrop(2)])

    def outcome(call):
        torch.manual_seed(3)
        result = call(image)
        return type(result), content_digest(result), torch.rand(()).item()

    assert outcome(lambda image: call_v2(transform, image)) == outcome(transform)


def test_a_transforms_hooks_run_on_a_single_image():
    (pad := v2.Pad(1)).register_forward_hook(lambda module, inputs, output: output[:1])
    assert transformed((FLIPPED, 7), [pad, v2.Pad(1)])[0].shape == (1, 8, 10)
