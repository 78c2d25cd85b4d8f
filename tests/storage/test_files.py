import os
import pickle
import shutil
from datetime import datetime

import psutil
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage.addresses import entry
from lightning_data_kit.storage.cache import cache_folder, cached_arrays
from lightning_data_kit.storage.files import Location, redact
from lightning_data_kit.testing import run_ranks
from tests.servers import http_server
from tests.tars import write_tar

FILES = {"a.txt": b"first", "deep/b.txt": b"second" * 999}


@pytest.fixture
def folder(tmp_path):
    for name, content in {**FILES, "._a.txt": b"", "__MACOSX/a.txt": b""}.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    return tmp_path / "data"


@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar"])
def test_folders_and_archives_read_alike(folder, kind):
    root = Location.of_folder(shutil.make_archive(folder, kind, folder) if kind else folder)
    assert {entry.name: entry.size for entry in root.walk()} == {name: len(data) for name, data in FILES.items()}
    copy = pickle.loads(pickle.dumps(root))
    assert [copy.read(name) for name in reversed(FILES)] == list(FILES.values())[::-1]
    assert root.at(root.path("deep")).read("b.txt", 3) == b"sec"


def test_linked_folders_are_entered_once(folder):
    (folder / "linked").symlink_to(folder / "deep")
    (folder / "deep/loop").symlink_to(folder)
    assert [entry.name for entry in Location.of(folder).walk()] == ["a.txt", "deep/b.txt", "linked/b.txt"]


def test_links_in_a_tar_are_followed_and_it_is_not_held_open(folder):
    (folder / "soft.txt").symlink_to("deep/b.txt")
    (folder / "hard.txt").hardlink_to(folder / "a.txt")
    (folder / "dangling.txt").symlink_to("gone")
    root = Location.of_folder(archive := shutil.make_archive(folder, "tar", folder))
    expected = {**FILES, "soft.txt": FILES["deep/b.txt"], "hard.txt": FILES["a.txt"]}
    assert {entry.name: root.read(entry.name) for entry in root.walk() if entry.size} == expected
    assert "dangling.txt" in [entry.name for entry in root.walk()]
    with pytest.raises(OSError, match=r"dangling\.txt.*link to a file outside the tar"):
        root.read("dangling.txt")
    assert archive not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_tar_at_a_url(folder, ranges):
    shutil.make_archive(folder, "tar", folder)
    with http_server(folder.parent, ranges) as server:
        assert Location.of_folder(f"{server.url}/data.tar").read("a.txt") == b"first"


def test_a_file_on_a_server_is_asked_for_again(folder):
    with http_server(folder) as server:
        server.faults.extend([503, "drop"])
        assert Location.of(server.url).read("a.txt") == b"first"
        with pytest.raises(OSError, match=r"gone\.txt.*does not exist"):
            Location.of(server.url).read("gone.txt")


def test_a_tar_that_is_cut_between_files_is_no_smaller_folder(tmp_path):
    os.truncate(write_tar(tmp_path / "cut.tar", FILES.items()), 1024)
    with pytest.raises(DataError, match=r"cut\.tar is truncated"):
        Location.of_folder(tmp_path / "cut.tar").walk()


@pytest.mark.parametrize("name", ["broken.zip", "broken.tar"])
def test_a_damaged_archive_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"not an archive" * 99)
    with pytest.raises(DataError, match=f"{name} is (damaged|not a tar)"):
        Location.of_folder(tmp_path / name).walk()


def test_credentials_are_hidden():
    assert redact("at s3://me:p@ss@b/a and https://h/a?sig=x&y=z, s3://b/part-?.tar") == (
        "at s3://***@b/a and https://h/a?*** s3://b/part-?.tar"
    )
    assert redact("s3://key:ab/cd@b/a https://h/a?TOKEN") == "s3://***@b/a https://h/a?***"
    for harmless in ("http://h:80/a@2x.png", "zip://a.csv::/home/me@work/a.zip", "s3://b/a@2x.png"):
        assert redact(harmless) == harmless
    assert "secret" not in repr(Location.of("s3://me:secret@b/a", {"key": "secret"}))


def test_of_several_processes_one_builds(tmp_path):
    def build():
        with (tmp_path / "builds").open("a") as file:
            file.write("x")
        return {"values": [1, 2]}

    assert run_ranks(lambda: list(cached_arrays("masks", tmp_path.name, build)["values"]), 3) == [[1, 2]] * 3
    assert (tmp_path / "builds").read_text() == "x"
    (cache_folder("masks") / f"{tmp_path.name}.npz").write_bytes(b"PK damaged")
    assert list(cached_arrays("masks", tmp_path.name, build)["values"]) == [1, 2]


def test_the_cache_is_private_and_moves_when_its_folder_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LDK_CACHE_DIR", str(tmp_path / "file/cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = cache_folder("masks")
    assert folder.parent.parent == tmp_path
    assert folder.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("etag", ["", '""'])
def test_the_date_tells_a_change_where_a_server_gives_an_empty_etag(etag):
    listed, asked, later = (
        entry("a.tar", {"size": 9, "ETag": etag, "LastModified": datetime(2026, 1, 1, 0, 0, *time)}).version
        for time in ((1, 500), (1, 0), (2, 0))
    )
    assert listed == asked != later
