import gzip
import os
import pickle
import random
import shutil
import tarfile

import psutil
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage.shards import Members, Shards, find_shards, index
from tests.tars import write_tar

TEXTS = Members((("a", "a"), ("b", "b")))


def members(keys, pad=0):
    return [(f"{key}.{field}", f"{key}-{field}".encode() + b" " * pad) for key in keys for field in "ab"]


def opened(where, **options):
    return Shards(find_shards(where, options), TEXTS)


def contents(shards):
    return {name: [shards.read(at, role).decode().strip() for role in "ab"] for at, name in enumerate(shards.names)}


def expected(keys):
    return {str(key): [f"{key}-a", f"{key}-b"] for key in keys}


def newer(data):
    return gzip.compress(gzip.decompress(data).replace(b"index 1", b"index 9"))


@pytest.fixture
def scans(monkeypatch):
    """The shards that have been read through."""
    seen, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda file, shown: seen.append(shown) or scan(file, shown))
    return seen


def test_every_way_to_name_shards(tmp_path):
    paths = [write_tar(tmp_path / f"s-{number}.tar", members([number])) for number in (8, 9, 10)]
    write_tar(tmp_path / "._s-8.tar", [])
    write_tar(tmp_path / "val" / "s-1.tar", members([1]))
    index.write_index(*find_shards(paths[0]))
    for where in (tmp_path, f"{tmp_path}/s-*", f"{tmp_path}/s-{{8..10}}.tar", paths, f"file://{tmp_path}"):
        assert list(opened(where).names) == ["8", "9", "10"]
    assert list(opened(f"{paths[2]}::{tmp_path}/s-{{8,9}}.tar").names) == ["10", "8", "9"]
    assert len(opened(f"{tmp_path}/**/*.tar")) == 4
    for where, message in [
        (f"{tmp_path}/s-{{8..11}}.tar", "s-11.tar does not exist"),
        (f"{tmp_path}/t*", "no tars"),
        ([tmp_path, paths[0]], "given 2 times"),
        (5, "must be a path"),
    ]:
        with pytest.raises(DataError, match=message):
            find_shards(where)


def test_linked_shards_and_odd_folder_names(tmp_path):
    real = write_tar(tmp_path / "real.tar", members([1]))
    (folder := tmp_path / "set [1] {a,b}").mkdir()
    (folder / "link.tar").symlink_to(real)
    assert contents(opened(folder)) == expected([1])


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_as_people_pack_them(tmp_path, form):
    keys = ["plain", "in/a.folder/x", "x_jpg.rf.12ab", "x_jpg.rf.34cd", "plain.2", "long/" * 40 + "é" * 80]
    packed = [(f"./{name}", data) for name, data in members(keys)]
    packed += [("._plain.a", b"?"), ("__MACOSX/plain.a", b"?"), ("in/.DS_Store", b"?"), ("README", b"?")]
    random.Random(0).shuffle(packed)
    packed += [("same.a", "./plain.a"), ("same.b", "./plain.b")]
    shards = opened(write_tar(tmp_path / "s.tar", packed, format=form))
    assert contents(shards) == expected(keys) | {"same": ["plain-a", "plain-b"]}


def test_one_key_in_two_shards_is_two_samples(tmp_path):
    write_tar(tmp_path / "s0.tar", members([1, 2]))
    write_tar(tmp_path / "s1.tar", members([2, 3]))
    write_tar(tmp_path / "s2.tar", [])
    assert list(opened(tmp_path).names) == ["1", "s0.tar/2", "s1.tar/2", "3"]


def test_joined_tars_are_read_to_the_end(tmp_path):
    parts = [write_tar(tmp_path / f"{number}", members([number])).read_bytes() for number in (1, 2)]
    (tmp_path / "both.tar").write_bytes(b"".join(parts))
    assert contents(opened(tmp_path)) == expected([1, 2])


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_compressed_shards_are_unpacked_once(tmp_path, compression):
    path = write_tar(tmp_path / f"s.tar.{compression}", members(range(3)), f"w:{compression}")
    copy = opened(path).readable[0].location.url
    before = os.stat(copy)
    assert contents(opened(path)) == expected(range(3))
    assert os.stat(copy).st_ino == before.st_ino
    os.remove(copy)
    assert contents(opened(path)) == expected(range(3))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=f"s.tar.{compression} is truncated"):
        opened(path)


@pytest.mark.parametrize("kept", [0, 100, 2048 + 515, 3072, 3072 + 200, 4096])
def test_truncation_is_never_taken_for_the_end(tmp_path, kept):
    path = write_tar(tmp_path / "cut.tar", members(["first", "second"]))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"cut.tar is .*truncated" + (".*'second" if kept > 512 else "")):
        opened(path)


def test_a_damaged_header_is_not_the_end(tmp_path):
    path = write_tar(tmp_path / "bad.tar", members([1, 2]))
    path.write_bytes(path.read_bytes().replace(b"2.a", b"9.a"))
    with pytest.raises(DataError, match=r"damaged, in or just after '1\.b'"):
        opened(path)


def test_index_is_made_once_and_again_when_a_shard_changes(tmp_path, scans):
    first, second = (write_tar(tmp_path / f"{number}.tar", members([number])) for number in (1, 2))
    opened(tmp_path), opened(tmp_path)
    write_tar(second, members([3, 4]))
    assert contents(opened(tmp_path)) == expected([1, 3, 4])
    assert scans == [str(first), str(second), str(second)]
    assert sorted(tmp_path.iterdir()) == [first, second]


def test_index_beside_a_shard_travels_with_it(tmp_path, scans):
    index.write_index(*find_shards(write_tar(tmp_path / "here" / "s.tar", members([1, 2]))))
    there = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    assert opened(there).fingerprint == opened(tmp_path / "here").fingerprint
    assert len(scans) == 1
    write_tar(there / "s.tar", members([3, 2]))  # of the same size
    assert contents(opened(there)) == expected([3, 2])


@pytest.mark.parametrize("damage", [lambda data: data[:-9], newer])
def test_a_damaged_or_newer_index_is_passed_over(tmp_path, scans, damage):
    index.write_index(*find_shards(write_tar(tmp_path / "s.tar", members([1]))))
    (tmp_path / "s.tar.ldk").write_bytes(damage((tmp_path / "s.tar.ldk").read_bytes()))
    assert contents(opened(tmp_path)) == expected([1])
    assert len(scans) == 2


def test_a_stale_index_that_passes_the_spot_check_never_misreads(tmp_path):
    keys = list(range(500))
    index.write_index(*find_shards(write_tar(tmp_path / "s.tar", members(keys))))
    keys[1:3] = 2, 1
    write_tar(tmp_path / "s.tar", members(keys))
    with pytest.raises(DataError, match="does not hold '1' where its index says"):
        contents(opened(tmp_path))
    assert contents(opened(tmp_path)) == expected(keys)


def test_holds_no_shard_open_and_pickles_without_its_table(tmp_path):
    for number in range(4):
        write_tar(tmp_path / f"{number}.tar", members(range(number * 300, number * 300 + 300)))
    shards = opened(tmp_path)
    assert len(pickled := pickle.dumps(shards)) < 2000
    assert contents(pickle.loads(pickled)) == expected(range(1200))
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


def test_shards_by_the_authors_of_webdataset(real_data):
    shards = Shards(find_shards(real_data / "shards/sample.tgz"), Members((("image", "png"), ("cls", "cls"))))
    assert len(shards) == 90
    assert shards.read(0, "image").startswith(b"\x89PNG")
