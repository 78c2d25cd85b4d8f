import contextlib
import functools
import gzip
import io
import os
import re
import time
from pathlib import Path

import pandas as pd

import lightning_data_kit
from lightning_data_kit import (
    DetectionDataModule,
    LanguageModelDataModule,
    SegmentationDataModule,
    TabularDataModule,
    TimeSeriesDataModule,
    toy,
)
from lightning_data_kit.cli import main
from lightning_data_kit.storage.housekeeping import KINDS, entries
from lightning_data_kit.tabular import store
from lightning_data_kit.testing import run_ranks
from tests.tars import pair_shards


def ldk_cache(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["cache", *map(str, arguments)]) == 0
    return out.getvalue()


def job(data, where):
    """Fill the cache with every kind of local data, clear it in the middle of the run, and go on."""
    store.PARTS_IN_MEMORY = 0
    modules = [
        DetectionDataModule(data / "boxes.csv", cache=where, num_workers=0),
        SegmentationDataModule(data / "packed.tar.gz", cache=where, num_workers=0),
        TabularDataModule(data / "boxes.csv", "class", cache=where),
        LanguageModelDataModule(data / "boxes.csv", 4, cache=where),
    ]
    for module in modules:
        module.batch_at(0, 0)
    said = ldk_cache("clear", *([] if where == "folder" else ["--folder", where]))
    for module in modules:
        assert list(module.val_dataloader())
    return said


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file() and not path.name.startswith((".in-use", ".room"))}


def test_clear_spares_running_jobs_and_the_users_files(tmp_path):
    toy.shapes(tmp_path, 10, 32)
    (tmp_path / "packed.tar.gz").write_bytes(gzip.compress((pair_shards(tmp_path) / "part-0.tar").read_bytes()))
    root, own = tmp_path / "cache", tmp_path / "own"
    os.environ["LDK_CACHE_DIR"] = str(root)
    names = [
        "notes.txt",
        "text/wiki.tokens",
        f"{'a' * 32}.npz",
        f"masks/{'a' * 32}.npz",
        f"masks/{'a' * 16}.npz",  # as Open Images names its images
        "unpacked/train.tar",
        f"tables/{'a' * 24}/sales.csv",
    ]
    theirs = {folder / name for folder in (root, own) for name in names}
    theirs.add(own / ".my-login/tokens")
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for where, flags in ((own, ["--folder", own]), ("folder", [])):
        (said,) = run_ranks(functools.partial(job, tmp_path, where), 1, timeout=60)
        assert "decoded images: removed" in said and "tables, parsed: in use" in said and "text: in use" in said
        before = files(root) | files(own)
        assert "in use" not in ldk_cache(*flags) and files(root) | files(own) == before
        assert "tables" not in ldk_cache("clear", *flags, "--only", "text")
        assert "tables, parsed: removed" in ldk_cache("clear", *flags)
    assert files(root) | files(own) == theirs
    assert "nothing is kept" in ldk_cache()


def test_what_can_no_longer_be_served_is_dropped(tmp_path, monkeypatch):
    def run(**arguments):
        run_ranks(lambda: DetectionDataModule(table, cache="folder", **arguments).batch_at(0, 0).names, 1, timeout=60)
        return [len(list(root.glob(pattern))) for pattern in ("decoded/*.ldk-cache", "image-sizes/*.npz")]

    monkeypatch.setenv("LDK_CACHE_DIR", str(root := tmp_path / "cache"))
    table = toy.shapes(tmp_path, 10, 64)
    assert (run(), run(image_size=16)) == ([1, 1], [2, 1])
    toy.shapes(tmp_path, 10, 64, seed=1)
    assert run() == [2, 2]
    (mine := root / "decoded/notes.txt").touch()
    for path in files(root):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    assert run() == [1, 1] and mine.exists()


def test_every_kind_that_the_library_writes_is_listed():
    code = "".join(path.read_text() for path in Path(lightning_data_kit.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'(?:cache_folder|cached_arrays|cache\.folder)\(\s*"([\w-]+)"', code)) == set(KINDS)


def test_every_array_that_is_made_from_a_table_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 0)
    rows = [(day, shop, "ab"[day % 2], "x|y", day / 7) for shop in "pq" for day in range(100)]
    pd.DataFrame(rows, columns=["day", "shop", "sort", "words", "sold"]).to_csv(path := tmp_path / "a.csv", index=False)
    further = {"tags": ["words"], "missing_target": "mask", "batch_by": "day", "weight": "day"}
    TabularDataModule(path, "sold", cache=tmp_path, **further).batch_at(0, 0)
    inputs = {"known": ["sort"], "static": ["shop"], "history": 4, "horizon": 2}
    TimeSeriesDataModule(path, "day", "sold", "shop", cache=tmp_path, **inputs).batch_at(0, 0)
    folder = tmp_path / "lightning_data_kit-tables"
    assert list(folder.glob("*/tags")) and list(folder.glob("*/past"))
    assert set(entries(folder, "tables")) == set(folder.glob("[!.]*"))
