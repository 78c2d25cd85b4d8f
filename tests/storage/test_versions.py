"""Every cache notices a local file that has other content, but the same size and modification time."""

import io
import os
import tarfile
import types

import pytest

from lightning_data_kit import LanguageModelDataModule, TabularDataModule
from lightning_data_kit.storage import versions
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.shards import find_shards
from lightning_data_kit.tabular import store


def write(path, text):
    if path.suffix == ".tar":
        with tarfile.open(path, "w") as tar:
            (member := tarfile.TarInfo("rows.csv")).size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    else:
        path.write_text(text)
    os.utime(path, (1, 1))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("rows.csv", "{}/rows.csv"),
        ("rows.csv", "{}"),
        ("rows.csv", "file://{}/*.csv"),
        ("a.tar", "tar://rows.csv::{}/a.tar"),
    ],
)
def test_a_table_is_read_again(tmp_path, monkeypatch, name, given):
    def targets(first):
        write(folder / name, "x,y\n" + "".join(f"{row},{first + row}.5\n" for row in range(3000)))
        module = TabularDataModule(given.format(folder), "y", val=None, shuffle=False, cache=tmp_path / "cache")
        return module.batch_at(0, 0).target[0].item(), module.state_dict()["data"]

    monkeypatch.setattr(store, "CELLS_IN_A_PART", 1)  # only a large table is cached
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 1)
    (folder := tmp_path / "data").mkdir()
    assert targets(1000) != targets(2000)
    assert any((tmp_path / "cache").iterdir())


def test_a_corpus_is_tokenized_again(tmp_path):
    for word in ("cat", "dog"):
        write(tmp_path / "corpus.txt", f"the {word} sleeps\n" * 20)
        assert word in LanguageModelDataModule(tmp_path / "corpus.txt", 4, val=None).vocab.freqs


def test_a_listing_and_a_single_file_agree_on_the_version(tmp_path):
    write(tmp_path / "a.txt", "a")
    (tmp_path / "link.txt").symlink_to(tmp_path / "a.txt")
    folder = Location.of(tmp_path)
    assert len({file.version for file in (*folder.files(), folder.info("a.txt"), folder.info("link.txt"))}) == 1


@pytest.mark.parametrize("look", [Location.files, lambda folder: folder.info("a.txt")])
def test_a_version_is_not_given_out_within_the_tick_of_the_last_change(tmp_path, monkeypatch, look):
    write(tmp_path / "a.txt", "a")
    changed, waits = (tmp_path / "a.txt").stat().st_ctime_ns, []
    monkeypatch.setattr(versions, "time", types.SimpleNamespace(time_ns=lambda: changed, sleep=waits.append))
    look(Location.of(tmp_path))
    assert waits == [0.025 if changed % 10**9 else 2]


def test_a_backup_by_hard_links_does_not_stop_a_running_job(tmp_path):
    write(tmp_path / "a.tar", "a")
    (shard,) = find_shards(tmp_path / "a.tar")
    os.link(tmp_path / "a.tar", tmp_path / "backup")
    shard.check_version()
    assert find_shards(tmp_path / "a.tar")[0].key != shard.key
