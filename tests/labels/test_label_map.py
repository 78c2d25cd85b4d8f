"""``label_map`` on every kind that has classes."""

import json
from collections import Counter

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import TensorDataset

from lightning_data_kit import (
    DataError,
    DatasetDataModule,
    DetectionDataModule,
    ResumeError,
    SegmentationDataModule,
    TabularDataModule,
    TabularEncoder,
    TextDataModule,
)

NAMES = ["van", "sign", "car", "bus"]
MAP = {"van": "car", "sign": None}
LABELS = [NAMES[number % 7 % 4] for number in range(70)]  # 20 of each, but 10 buses


class Listed(TensorDataset):
    classes = NAMES


class Idle(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def frame(labels):
    return pd.DataFrame({"x": np.arange(len(labels)) / 2, "text": [f"w{i}" for i in range(len(labels))], "y": labels})


def table(labels=LABELS, **arguments):
    return TabularDataModule(frame(labels), "y", num_workers=0, **arguments)


def text(labels=LABELS, **arguments):
    return TextDataModule(frame(labels), "text", "y", num_workers=0, **arguments)


def dataset(labels=LABELS, **arguments):
    data = Listed(torch.arange(len(labels)), torch.tensor(list(map(NAMES.index, labels))))
    return DatasetDataModule(data, num_workers=0, **arguments)


def seen(module, split="train"):
    """Return the id and the class of each sample of an epoch."""
    pairs = [(it[0], it[1]) if isinstance(it, list | tuple) else (it.ids, it.target) for it in module.loader(split)]
    ids, numbers = (torch.cat(each).tolist() for each in zip(*pairs, strict=True))
    return [(index, module.classes[number]) for index, number in zip(ids, numbers, strict=True)]


by_sample = pytest.mark.parametrize("make", [table, text, dataset])
by_column = pytest.mark.parametrize("make", [table, text])


@by_sample
def test_samples_are_merged_and_dropped_and_keep_their_ids_and_splits(make):
    module, plain = make(label_map=MAP, test=0.2), make(test=0.2)
    assert sorted(module.classes) == ["bus", "car"]
    for split in ("train", "val", "test"):
        expected = [(index, MAP.get(name, name)) for index, name in seen(plain, split) if name != "sign"]
        assert sorted(seen(module, split)) == sorted(expected)
    assert "'van' to 'car' (20), 'sign' dropped (20)" in str(module)


@by_sample
def test_stratify_the_balanced_sampler_and_check_see_the_new_classes(make):
    module = make(label_map=MAP, stratify=True)
    assert Counter(name for _, name in seen(module, "val")) == {"car": 8, "bus": 2}
    assert "van" not in (report := str(module.check())) and "car" in report
    drawn = Counter(name for _, name in seen(make(LABELS * 20, label_map=MAP, sampler="balanced", val=None)))
    assert drawn.total() == 1000 and 430 < drawn["bus"] < 570


@by_sample
@pytest.mark.parametrize(
    ("label_map", "message"),
    [
        ({"vann": "car"}, "'vann', which matches no label. Did you mean 'van'"),
        ({"sign": "None"}, "write null in YAML"),
        ({"car": ["van", "bus"]}, "one class, or None"),
        (dict.fromkeys(NAMES), "drops all"),
    ],
)
def test_a_faulty_map_is_refused(make, label_map, message):
    with pytest.raises(DataError, match=message):
        seen(make(label_map=label_map))


@by_sample
@pytest.mark.parametrize(("saved", "given"), [(MAP, {**MAP, "van": "bus"}), (MAP, None), (None, MAP)])
def test_a_checkpoint_refuses_another_map(make, saved, given):
    first = make(label_map=saved, batch_size=8)
    next(batches := iter(first.train_dataloader()))
    state, same = first.state_dict(), make(label_map=saved, batch_size=8)
    same.load_state_dict(state)
    assert len(seen(same)) == len(first.indices()) - 8 and list(batches)
    with pytest.raises(ResumeError, match="was trained with label_map="):
        make(label_map=given).load_state_dict(state)


@by_column
def test_a_key_may_be_for_test_data_alone_also_after_a_checkpoint(make):
    arguments = {"test": frame(["auto", "sign", "bus"]), "label_map": {**MAP, "auto": "car"}}
    restored = make(**arguments)
    restored.load_state_dict(make(label_map=MAP).state_dict())
    for module in (make(**arguments), restored):
        assert seen(module, "test") == [(0, "car"), (2, "bus")]


@by_column
def test_ratings_and_empty_cells_are_mapped(make):
    ratings = [1, 2, 3, 4, 5, None] * 3
    module = make(ratings, label_map={1: "bad", 2: "bad", 3: None, 4: "good", 5: "good", "": None}, val=None)
    assert sorted(seen(module))[:4] == [(0, "bad"), (1, "bad"), (3, "good"), (4, "good")]
    assert make([0, 1, -1] * 3, label_map={-1: None}, val=None).classes == [0, 1]
    with pytest.raises(DataError, match="needs a target of classes"):
        seen(make([0.5, 1.5, -1] * 3, label_map={-1: None}))


@by_column
def test_too_few_classes_point_to_the_map(make):
    with pytest.raises(DataError, match=r"label_map=\{'sign': None, 'van': None\}"):
        seen(make(classes=["car", "bus"]))


@pytest.mark.parametrize("kind", [TabularDataModule, TextDataModule])
def test_yaml_booleans_and_numbers_match_and_come_back_from_a_checkpoint(kind, tmp_path):
    frame(["Yes", "no", "7", "maybe"] * 5).to_csv(tmp_path / "data.csv", index=False)

    def cli(label_map):
        own = "  text: text\n" * (kind is TextDataModule)
        data = f"data:\n  data: {tmp_path}/data.csv\n  target: y\n  val: null\n  num_workers: 0\n{own}"
        (tmp_path / "config.yaml").write_text(f"{data}  label_map: {label_map}\n")
        trainer = {"max_steps": 1, "logger": False, "default_root_dir": tmp_path, "accelerator": "cpu"}
        arguments = ["--config", str(tmp_path / "config.yaml")]
        return LightningCLI(Idle, kind, args=arguments, run=False, trainer_defaults=trainer, save_config_callback=None)

    run = cli("{yes: spam, no: ham, 7: ham, maybe: null}")
    run.trainer.fit(run.model, datamodule=run.datamodule)
    run.trainer.save_checkpoint(tmp_path / "last.ckpt")
    for module in (run.datamodule, kind.load_from_checkpoint(tmp_path / "last.ckpt")):
        assert module.classes == ["ham", "spam"] and len(module.indices()) == 15
    with pytest.raises(DataError, match="quote 'no'"):
        seen(cli("{maybe: no}").datamodule)


def test_a_saved_encoder_holds_the_map(tmp_path):
    table(label_map=MAP).encoder.save(tmp_path / "encoder.json")
    encoder = TabularEncoder.load(tmp_path / "encoder.json")
    assert (encoder.targets[0].label_map, encoder.decode([1, 0]).tolist()) == (MAP, ["car", "bus"])


def test_datasets_of_numbers_and_of_names():
    numbers = [(index, index % 4) for index in range(8)]
    module = DatasetDataModule(numbers, val=numbers[3:5], label_map={1: None, 2: 0}, num_workers=0)
    assert (module.classes, seen(module, "val")) == ([0, 3], [(3, 3), (4, 0)])
    assert dataset(label_map={0: 2, "sign": None}).classes == ["car", "bus"]
    module = DatasetDataModule([{"label": name} for name in NAMES], val=None, shuffle=False, label_map=MAP)
    assert [sample["label"] for sample in module.datapipe()] == ["car", "car", "bus"]


@pytest.fixture
def coco(tmp_path):
    boxes = [(0, 3), (0, 5), (0, 8), (1, 5), (2, 9), (2, 3)]
    for image in range(3):
        PIL.Image.new("RGB", (32, 32)).save(tmp_path / f"{image}.png")
    annotations = [
        {"id": at, "image_id": image, "category_id": category, "bbox": [at, 1, 8, 8], "iscrowd": int(at == 2)}
        for at, (image, category) in enumerate(boxes)
    ]
    file = {
        "images": [{"id": image, "file_name": f"{image}.png"} for image in range(3)],
        "categories": [{"id": number, "name": name} for number, name in zip([3, 5, 8, 9], NAMES, strict=True)],
        "annotations": annotations,
    }
    (tmp_path / "boxes.json").write_text(json.dumps(file))
    return lambda **arguments: DetectionDataModule(tmp_path / "boxes.json", val=None, shuffle=False, **arguments)


def test_boxes_are_dropped_and_category_ids_stay_those_of_the_file(coco):
    module = coco(label_map={**MAP, "bus": "coach"}, num_workers=0)
    assert (module.classes, module.category_ids) == (["__background__", "car", "coach"], [-1, 8, 9])
    batch = next(iter(module.train_dataloader()))
    assert [target["iscrowd"].tolist() for target in batch.targets] == [[0, 1], [], [0, 0]]
    found = [(it["image_id"], it["category_id"], it["bbox"][0]) for it in batch.to_coco(batch.targets)]
    assert found == [(0, 8, 0), (0, 8, 2), (2, 9, 4), (2, 8, 5)]
    assert "'van' to 'car' (2), 'sign' dropped (2)" in str(module)
    assert "coach" in str(module.check())
    with pytest.raises(ResumeError, match="label_map="):
        coco(label_map=MAP).load_state_dict(module.state_dict())


def test_detection_points_to_the_map_and_checks_its_keys(coco):
    with pytest.raises(DataError, match=r"label_map=\{'sign': None, 'van': None\}"):
        coco(classes=["car", "bus"]).setup()
    assert coco(classes=["bus", "car"], label_map=MAP).category_ids == [-1, 9, 8]
    with pytest.raises(DataError, match="Did you mean 'sign'"):
        coco(label_map={"signs": None}).setup()


@pytest.fixture
def masks(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    PIL.Image.new("RGB", (32, 32)).save(tmp_path / "images/a.png")
    PIL.Image.fromarray(np.resize(np.uint8([0, 1, 2, 3, 255, 3, 3, 3]), (32, 32))).save(tmp_path / "masks/a.png")
    folders = {"images": tmp_path / "images", "masks": tmp_path / "masks"}
    return lambda **arguments: SegmentationDataModule(**folders, val=None, num_workers=0, **arguments)


@pytest.mark.parametrize(
    ("arguments", "classes", "row"),
    [
        ({"classes": NAMES, "label_map": MAP}, ["car", "bus"], [0, 255, 0, 1, 255]),
        ({"classes": NAMES, "label_map": {0: 2, 1: None}}, ["car", "bus"], [0, 255, 0, 1, 255]),
        ({"num_classes": 4, "label_map": {2: 0}}, ["0", "1", "3"], [0, 1, 0, 2, 255]),
        ({"classes": NAMES, "mask_map": {255: 0, 3: 1}, "label_map": MAP}, ["car", "bus"], [0, 255, 0, 255, 0]),
    ],
)
def test_masks_are_renumbered(masks, arguments, classes, row):
    module = masks(**arguments)
    assert (module.classes, module.num_classes) == (classes, len(classes))
    assert next(iter(module.train_dataloader())).masks[0, 0, :5].tolist() == row
    assert len(module.class_frequencies()) == len(classes) and "label_map" in str(module)
    masks(**arguments).load_state_dict(module.state_dict())
    with pytest.raises(ResumeError, match="label_map="):
        masks(**arguments | {"label_map": {3: None}}).load_state_dict(module.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label_map": {1: None}}, "classes, or num_classes"),
        ({"classes": NAMES, "label_map": {"cars": None}}, "Did you mean 'car'"),
        ({"classes": NAMES, "label_map": {"van": None}, "ignore_index": 1}, "would also be a class"),
    ],
)
def test_a_faulty_map_for_masks_is_refused(masks, arguments, message):
    with pytest.raises(DataError, match=message):
        masks(**arguments)


@by_column
def test_one_rule_tells_the_task_and_finds_faulty_labels(make):
    for labels, message in [([1, 2, 3, 4, 5], "task='regression'"), (["Car", "car"], "both"), (["a", "?"], "row 1")]:
        with pytest.raises(DataError, match=message):
            seen(make(labels * 4, val=None))
    assert make([10, 9, 2] * 4, task="classification", val=None).classes == [2, 9, 10]
    assert make([0.5, 1, 2] * 4).classes is make(list(range(0, 300, 10))).classes is None


def test_numbers_that_are_declared_as_classes_need_no_task(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": ["a"] * 9, "y": list("abc") * 3}).class_encode_column("y")
    assert TextDataModule(data, "text", "y", val=None).classes == ["a", "b", "c"]
    for number in range(9):
        (tmp_path / str(number % 3)).mkdir(exist_ok=True)
        (tmp_path / f"{number % 3}/{number}.txt").write_text("a")
    assert TextDataModule(tmp_path, val=None).classes == [0, 1, 2]
    assert TextDataModule(tmp_path, val=None, label_map={1: None}).classes == [0, 2]
    assert text(pd.Categorical([1, 2, 3] * 3), val=None).classes == [1, 2, 3]


class OpensLazily:
    targets, file = (0, 1, 2) * 3, None

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.file = "open"
        return index, self.targets[index]


def test_a_mapped_dataset_keeps_no_file_open_for_workers_to_share():
    DatasetDataModule(data := OpensLazily(), label_map={2: 1}).setup("fit")
    assert data.file is None
