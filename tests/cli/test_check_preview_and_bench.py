import json
import re
import time
from pathlib import Path

import PIL.Image
import pytest
import yaml
from torch.utils.data import IterableDataset

from lightning_data_kit import Augment, DetectionDataModule, toy
from lightning_data_kit.cli import bench, main
from lightning_data_kit.cli.timing import STAGES, timed_stages
from tests.tars import pair_shards

pytestmark = pytest.mark.slow

AUGMENT = {"class_path": "lightning_data_kit.Augment", "init_args": {"hflip": 0.5}}
BOXES = {"annotations": "boxes.csv", "image_size": 32, "batch_size": 4, "train_transforms": AUGMENT}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    toy.shapes(tmp_path, 30, 48)
    pair_shards(tmp_path / "shards")
    Path("t.csv").write_text("words,x,y\n" + "".join(f"w{n} and w{n + 1},{n * 7 % 11}.5,{n % 2}\n" for n in range(20)))


def config(data, **others):
    Path("run.yaml").write_text(
        yaml.safe_dump({"trainer": {"max_epochs": 2}, "model": {"lr": 1}, "data": data, **others})
    )
    return "run.yaml"


FAKE = {"class_path": "torchvision.datasets.FakeData", "init_args": {"size": 10, "image_size": [3, 8, 8]}}
TO_TENSOR = {"class_path": "torchvision.transforms.ToTensor"}


@pytest.mark.parametrize(
    ("section", "name"),
    [
        (BOXES, "DetectionDataModule"),
        ({"class_path": "lightning_data_kit.DetectionDataModule", "init_args": BOXES}, "DetectionDataModule"),
        ({"shards": "shards", "mask_map": {2: 1}}, "SegmentationDataModule"),
        ({"data": "t.csv", "target": "y"}, "TabularDataModule"),
        ({"data": "t.csv", "text": "words", "target": "y"}, "TextDataModule"),
        ({"data": "t.csv", "sequence_length": 8}, "LanguageModelDataModule"),
        ({"data": FAKE, "val": None, "train_transforms": TO_TENSOR}, "DatasetDataModule"),
        ({"data": {"class_path": f"{__name__}.Flow", "init_args": {"pause": 0}}, "val": None}, "StreamDataModule"),
        ({"class_path": "tests.helpers.Numbers", "init_args": {"length": 20}}, "Numbers"),
    ],
)
def test_every_kind_is_checked_and_timed_from_its_config(section, name, capsys):
    assert main(["check", config(section), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["title"] == name
    assert main(["bench", "run.yaml", "--seconds", "0.01", "--data.num_workers=0"]) == 0
    assert re.search(r"\nread +[\d,]+ +\d+%\n.*\n0 \(yours\) +[\d,]+", capsys.readouterr().out, re.DOTALL)


def test_each_member_and_each_named_set_is_timed(capsys):
    table = {"data": "t.csv", "target": "y", "drop": ["words"], "num_workers": 0}
    member = {"class_path": "lightning_data_kit.TabularDataModule", "init_args": table}
    combined = {
        "class_path": "lightning_data_kit.CombinedDataModule",
        "init_args": {"members": dict.fromkeys("ab", member)},
    }
    Path("night.csv").write_text("x,y\n20.5,0\n21.5,1\n")
    for section, split, titles in [
        (combined, "train", ["member a", "member b"]),
        (combined, "val", ["member a", "member b"]),
        ({**table, "val": 0.2, "val_sets": {"night": "night.csv"}}, "val", ["TabularDataModule", "set night"]),
    ]:
        assert main(["bench", config(section), "--seconds", "0.01", "--split", split]) == 0
        assert re.findall(rf"(\w[\w ]*), {split}, in one process", capsys.readouterr().out) == titles


def test_exit_status_and_files(capsys):
    command = ["check", "--data.annotations", "boxes.csv", "--data.val=null"]
    assert main([*command, "--strict"]) == 0
    with open("boxes.csv", "a") as table:
        print("00001.jpg,circle,5,5,6,20", file=table, flush=True)
        assert (main(command), main([*command, "--strict"])) == (0, 1)
        print("00001.jpg,circle,5,5,5,20", file=table)
    assert main([*command, "--json", "report.json", "--html", "report.html"]) == 1
    assert "ERROR in train: 1 box with no area" in capsys.readouterr().out
    assert [it["kind"] for it in json.loads(Path("report.json").read_text())["findings"]] == ["empty_box", "tiny_box"]
    assert "data:image/jpeg" in Path("report.html").read_text()


def test_the_section_may_be_a_file_of_its_own():
    Path("boxes.yaml").write_text(yaml.safe_dump(BOXES))
    assert main(["check", config("boxes.yaml")]) == main(["check", "--data", "boxes.yaml", "--json", "new/a.json"]) == 0
    assert main(["check", config("DetectionDataModule"), "--data.annotations", "boxes.csv"]) == 0


class Downloaded(DetectionDataModule):
    def prepare_data(self):
        print("Downloading")
        toy.shapes(Path(self.data).parent, 30, 48)

    def teardown(self, stage):
        raise AssertionError("it may delete the files")


@pytest.mark.parametrize("command", ["check --json", "preview", "bench --seconds 0.01"])
def test_a_subclass_prepares_its_data_first(command, capsys):
    assert main([*command.split(), "--data", f"{__name__}.Downloaded", "--data.annotations", "new/boxes.csv"]) == 0
    assert "json" not in command or json.loads(capsys.readouterr().out)["ok"]


def test_the_set_up_summary_does_not_steer_the_terminal(caplog):
    Path("t.csv").write_text("x,y\n" + "1.5,\x1b[2J\n2.5,b\n" * 9)
    with caplog.at_level("INFO", "lightning_data_kit"):
        main(["check", "--data.data", "t.csv", "--data.target", "y"])
    assert "\\x1b[2J" in "".join(caplog.messages) and "\x1b" not in "".join(caplog.messages)


def test_preview_follows_the_config_its_seed_and_flags():
    assert main(["preview", config(BOXES, seed_everything=7), "--epoch=1", "--step=2", "--data.batch_size", "2"]) == 0
    module = DetectionDataModule("boxes.csv", image_size=32, batch_size=2, train_transforms=Augment(hflip=0.5), seed=7)
    assert PIL.Image.open("preview.png").tobytes() == module.preview(epoch=1, step=2).tobytes()
    assert main(["preview", "run.yaml", "-o", "new/a.jpg"]) == 0 and Path("new/a.jpg").read_bytes()[:2] == b"\xff\xd8"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check", "Give a YAML file"),
        ("check gone.yaml", "gone.yaml"),
        ("check boxes.csv", "not a LightningCLI config"),
        ("check run.yaml --data.imagesize 3", "Did you mean 'image_size'"),
        ("check run.yaml --data.batch_size many", "batch_size"),
        ("check run.yaml --data train.Birds", "Could not import 'train.Birds'"),
        ("check run.yaml --data.train_transforms.hflip 7", "ldk check: Augment(hflip=7"),
        ("check --json run.yaml", "would be written over"),
        ("preview run.yaml --step 99", "from 0 to 5"),
        ("bench run.yaml --split test", "There is no test split"),
    ],
)
def test_mistakes_get_a_message(command, message, capsys):
    config(BOXES)
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err


class Flow(IterableDataset):
    def __init__(self, pause: float):
        self.pause = pause

    def __iter__(self):
        for number in range(64):
            time.sleep(self.pause)
            yield number


class Slow:
    def __call__(self, sample):
        time.sleep(0.02)
        return sample


def benched(section, capsys):
    """Return each stage's samples a second, and all that was printed."""
    assert main(["bench", config(section | {"num_workers": 0}), "--seconds", "0.05"]) == 0
    said = capsys.readouterr().out
    return {name: int(rate.replace(",", "")) for name, rate in re.findall(r"(?m)^(\S+) +([\d,]+) +\d+%", said)}, said


@pytest.mark.parametrize("argument", ["train_transforms", "batch_transforms"])
def test_bench_blames_the_slow_stage(argument, capsys):
    rates, said = benched(BOXES | {"batch_size": 1, argument: {"class_path": f"{__name__}.Slow"}}, capsys)
    assert list(rates) == ["read", "decode", "augment", "hand-over", "all"]
    assert rates["augment"] <= 50 and ("Use Augment" in said) == (argument == "train_transforms")


def test_bench_says_what_fuse_would_gain(monkeypatch, capsys):
    def measured(module, split, workers, seconds, stages, cached):
        is_fused = "fused" in repr(module.train_transforms)
        return bench.Timing(100 * (4 + cached if is_fused else 1), 99)

    flip = [{"class_path": "torchvision.transforms.v2.RandomHorizontalFlip"}]
    said = benched(BOXES | {"train_transforms": flip}, capsys)[1]
    assert "fused      RandomHorizontalFlip" in said and "With fuse(train_transforms) it was" in said
    monkeypatch.setattr(bench, "timed_loader", measured)
    said = benched(BOXES | {"train_transforms": flip}, capsys)[1]
    assert "4.0 times as fast, and 5.0 times as fast once cached" in said and "Set train_transforms=fuse" in said
    fused = {"class_path": "lightning_data_kit.fuse", "init_args": {"transforms": flip}}
    assert not any("fuse" in benched(BOXES | {"train_transforms": own}, capsys)[1] for own in (fused, AUGMENT))


def test_bench_spreads_the_filling_of_a_shuffle_buffer_over_its_samples(capsys):
    flow = {"class_path": f"{__name__}.Flow", "init_args": {"pause": 0.002}}
    rates, said = benched({"data": flow, "val": None, "batch_size": 2}, capsys)
    assert 40 < rates["read"] < 1000 and "workers do not read a stream" in said


@pytest.mark.parametrize(
    ("rates", "arguments", "advice"),
    [
        ({0: 100, 2: 190}, {"num_workers": 0}, "Set num_workers=2: it was 1.9"),
        ({0: 150, 2: 100}, {"num_workers": 2}, "Keep the settings"),
        ({0: 500, 2: 100}, {"num_workers": 2}, "Set num_workers=0"),
        ({0: 100, 2: 100}, {"num_workers": 2, "cache": False}, "Set cache='auto': later epochs were 3.0"),
    ],
)
def test_bench_recommends_from_what_it_measured(rates, arguments, advice, monkeypatch, capsys):
    def measured(module, split, workers, seconds, stages, cached):
        return bench.Timing(rates.get(workers, 1) * (3 if cached else 1), 99)

    def even(*arguments):
        return timed_stages(*arguments)._replace(seconds=dict.fromkeys(STAGES, 1.0))

    monkeypatch.setattr(bench, "timed_loader", measured)
    monkeypatch.setattr(bench, "timed_stages", even)
    assert main(["bench", config(BOXES | arguments), "--seconds", "0.01"]) == 0
    assert advice in capsys.readouterr().out
