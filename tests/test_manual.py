"""Run the manual's Python snippets, page by page, in a folder that holds the files that they name."""

import json
import logging
import re
import socket
import zipfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import lightning_data_kit
from lightning_data_kit.engine.loading import placement
from lightning_data_kit.engine.loading.processes import WorkerProcess
from tests.helpers import quiet_trainer
from tests.scripts import run_script

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


class AnyModel(pl.LightningModule):
    """Stands where a snippet says "your model"."""

    def __init__(self, *_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, numeric, categorical):
        return torch.zeros(len(numeric), 2)

    def training_step(self, batch):
        return self.weight.square()

    validation_step = training_step

    def predict_step(self, batch):
        if hasattr(batch, "future"):
            return torch.zeros(batch.future.shape[:2])
        return torch.zeros(len(batch.ids), dtype=torch.int64)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(name).write_text(content)
    elif name.endswith(".npy"):
        np.save(name, content)
    else:
        PIL.Image.fromarray(content).save(name)


def lay_out_files():
    rng = np.random.default_rng(0)
    for number in range(20):
        write(f"photos/{number % 2}/{number}.jpg", rng.integers(0, 256, (24, 24, 3), np.uint8))
        write(f"labels/{number % 2}/{number}.png", rng.integers(0, 3, (24, 24), np.uint8))
        write(f"tests/clips/{number % 2}/{number}.npy", rng.random((4, 3), np.float32))
    triangle = {"image_id": 1, "category_id": 1, "bbox": [2, 2, 9, 9], "segmentation": [[2, 2, 11, 2, 2, 11]]}
    coco = {"images": [{"id": 1, "file_name": "photos/0/0.jpg"}], "categories": [{"id": 1, "name": "sail"}]}
    write("instances.json", json.dumps(coco | {"annotations": [triangle]}))
    rows = pd.DataFrame({"age": rng.integers(9, 70, 40), "sex": ["m", "f"] * 20, "Survived": rng.integers(0, 2, 40)})
    write("train.csv", rows.to_csv(index=False))
    write("day.csv", rows[:9].to_csv(index=False))
    write("night.csv", rows[9:20].to_csv(index=False))
    write("test.csv", rows.drop(columns="Survived").to_csv(index=False))
    write(
        "searches.csv", rows.rename(columns={"Survived": "clicked"}).assign(query=rows.index // 2).to_csv(index=False)
    )
    write("labels/a.csv", rows.assign(Image="a.jpg").to_csv(index=False))
    days = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=207), "promotion": np.arange(207) % 9 == 0})
    days = days.merge(pd.DataFrame({"store": [1, 2], "region": ["north", "south"]}), "cross")
    write("sales.csv", days[:400].assign(units=rng.poisson(9, 400)).to_csv(index=False))
    write("next-week.csv", days[400:].to_csv(index=False))
    write("reviews.csv", "review,sentiment\n" + "a fine film,good\na dull film,bad\n" * 20)
    write("events.jsonl", "".join(json.dumps({"user": number}) + "\n" for number in range(50)))
    with zipfile.ZipFile("glove.6B.zip", "w") as archive:
        archive.writestr("glove.6B.100d.txt", "film 0.1 0.2\nfine 0.3 0.4\n")
    for name in ("wiki.train.tokens", "wiki.valid.tokens"):
        write(name, "the quick brown fox\n" * 999)
    Path("export.csv").write_text(rows.to_csv(index=False).replace("\n", "\nyears,\u2013,\u2013\n", 1), "cp1252")
    Path("web").mkdir()
    pages = pd.DataFrame({"content": [f"page {number} " * 40 for number in range(60)]})
    pages.to_json("web/0.jsonl.gz", orient="records", lines=True)
    pack_photos()


def pack_photos():
    """Write the photos as shards with boxes, as shards with captions, and as Parquet with masks."""
    photos = sorted(Path("photos").glob("[01]/*.jpg"))
    boxes = {"xmin": 8, "ymin": 8, "xmax": 20, "ymax": 20, "class": "sail"}
    Path("hub").mkdir()
    for folder, name, own in [("train", "train", photos[:16]), ("val", "validation", photos[16:])]:
        lightning_data_kit.write_shards([{"jpg": photo, "json": boxes} for photo in own], f"shards/{folder}")
        masks = [Path("labels", photo.parent.name, f"{photo.stem}.png") for photo in own]
        columns = {"image": map(Path.read_bytes, own), "annotation": map(Path.read_bytes, masks)}
        pd.DataFrame(columns).to_parquet(f"hub/{name}-0.parquet")
    captioned = [{"jpg": photo, "txt": "a sail", "cls": 0} for photo in photos]
    lightning_data_kit.write_shards(captioned, "captioned", samples_per_shard=10)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.NOTSET, "lightning_data_kit")  # which puts back the level that a snippet sets
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", local_only(socket.socket.connect))
    lay_out_files()
    build, brief = pl.Trainer.__init__, {"fast_dev_run": True, "devices": 1}
    monkeypatch.setattr(pl.Trainer, "__init__", lambda self, **given: build(self, **given | brief))
    started, start = [], WorkerProcess.start
    monkeypatch.setattr(placement, "allowed_cpus", lambda: 1)
    monkeypatch.setattr(placement, "cpu_quota", lambda: 1)
    monkeypatch.setattr(WorkerProcess, "start", lambda process: started.append(start(process)))
    run_snippets(page, "__main__")
    if started:  # a spawned worker first runs the script under this name
        started.clear()
        run_snippets(page, "__mp_main__")
        assert not started, 'under spawn this crashes: put what loads batches under `if __name__ == "__main__":`'


def test_the_readme_runs_as_pasted_where_workers_are_spawned(tmp_path):
    result = run_script(snippets_of(ROOT / "README.md")[0], tmp_path, "spawn")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("`max_epochs=1` reached") == 1
    assert (tmp_path / "batch.png").is_file()


@pytest.mark.parametrize(
    ("name", "metric", "least", "written"),
    [
        ("detection", "val_recall", 0.6, "predictions.csv"),
        ("segmentation", "val_miou", 0.8, "predicted/00007.png"),
        ("table", "val_accuracy", 0.8, "predictions.csv"),
        ("existing-datamodule", "val_accuracy", 0.9, "stopped.ckpt"),
    ],
)
def test_a_tutorial_learns_as_pasted_where_workers_are_spawned(name, metric, least, written, tmp_path):
    score = f"print(trainer.validate(model, datamodule=data, verbose=False)[0][{metric!r}])"
    result = run_script("\n".join([*snippets_of(ROOT / f"docs/tutorials/{name}.md"), score]), tmp_path, "spawn")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > least
    assert (tmp_path / written).is_file()


def snippets_of(page):
    return re.findall(r"(?sm)^```python\n(.*?)^```", page.read_text())


def run_snippets(page, module_name):
    """Run a page's blocks in turn. They get the reader's `model` and `trainer`, and must import all else."""
    names = {"__name__": module_name, "model": AnyModel(), "trainer": quiet_trainer()}
    for snippet in snippets_of(page):
        exec(compile(snippet, page.name, "exec"), names)
    modules = [value for value in names.values() if isinstance(value, lightning_data_kit.DataModule)]
    for module in modules:
        module.teardown()


def local_only(connect):
    def guarded(self, address):
        assert self.family == socket.AF_UNIX or address[0] == "127.0.0.1", "a snippet reaches for the network"
        return connect(self, address)

    return guarded
