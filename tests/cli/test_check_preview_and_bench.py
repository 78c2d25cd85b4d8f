import json
import re
import time
from pathlib import Path

import PIL.Image
import pytest
import yaml

from lightning_data_kit import Augment, DetectionDataModule, toy
from lightning_data_kit.cli import bench, main
from lightning_data_kit.cli.stages import timed_stages
from tests.tars import pair_shards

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
        ({"class_path": "tests.helpers.Numbers", "init_args": {"length": 20}}, "Numbers"),
    ],
)
def test_every_kind_is_checked_and_timed_from_its_config(section, name, capsys):
    assert main(["check", config(section), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["title"] == name
    assert main(["bench", "run.yaml", "--seconds", "0.01", "--data.num_workers=0"]) == 0
    assert re.search(r"\nread +[\d,]+ +\d+%\n.*\n0 \(yours\) +[\d,]+", capsys.readouterr().out, re.DOTALL)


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
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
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


def test_bench_blames_the_slow_stage_and_recommends_from_what_it_measured():
    def slow(sample):
        time.sleep(0.02)
        return sample

    module = DetectionDataModule("boxes.csv", batch_size=4, train_transforms=slow, cache=False)
    stages = timed_stages(module, "train", 0)
    assert list(stages.seconds) == ["read", "decode", "augment", "hand-over"]
    assert stages.samples == 4 and stages.seconds["augment"] >= 0.08
    stages = stages._replace(seconds={"read": 1, "decode": 1, "augment": 5})
    runs, cached = {0: bench.Run(100, 0), 2: bench.Run(190, 0)}, {0: bench.Run(300, 99), 2: bench.Run(500, 99)}
    advice = " ".join(bench.recommendations(module, "train", stages, 0, runs, cached))
    assert all(words in advice for words in ("num_workers=2: it was 1.9", "cache='auto'", "Use Augment"))
    assert "num_workers" not in " ".join(bench.recommendations(module, "train", stages, 2, runs, cached))
