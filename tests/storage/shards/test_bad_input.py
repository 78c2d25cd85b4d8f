import gzip
import os
import pickle
import random
import shutil
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_data_kit import DataError, write_shards
from lightning_data_kit.storage.cache import cache_folder
from lightning_data_kit.storage.shards import encoding, find_shards, index
from lightning_data_kit.storage.tars import copies, listing
from lightning_data_kit.testing import run_ranks
from tests.storage.shards.test_reading import contents, expected, members, opened
from tests.tars import write_tar

pytestmark = pytest.mark.timeout(60)

LONG = "long/" * 30 + "é"


def header(name, kind=tarfile.REGTYPE, size=0, link=""):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.linkname = kind, size, link
    return info.tobuf(tarfile.GNU_FORMAT)


def with_more(path, more):
    """Write a tar of one sample, followed by these blocks."""
    path.write_bytes(write_tar(path, members([1])).read_bytes()[:2048] + more + bytes(1024))
    return path


def test_an_index_of_format_1_still_opens(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "s.tar", members([1, "a/b.c", LONG]), format=tarfile.GNU_FORMAT)
    shutil.copy(Path(__file__).with_name("index-v1.ldk"), tmp_path / "s.tar.ldk")
    monkeypatch.delattr(index, "scan")
    assert contents(opened(path)) == expected([1, "a/b.c", LONG])


@pytest.mark.parametrize(
    "more",
    [
        header("back.a", size=-512),
        header("x", tarfile.XHDTYPE, 512) + b"14 size=-1536\n".ljust(512, b"\0") + header("back.a"),
        header("name", tarfile.GNUTYPE_LONGNAME, 1 << 50),
        header("name", tarfile.GNUTYPE_LONGNAME) * 2000,
        header("huge.a", size=1 << 70),
    ],
    ids=["negative size", "negative PAX size", "endless name", "endless names", "endless member"],
)
def test_headers_that_lie(tmp_path, more):
    with pytest.raises(DataError, match=r"s\.tar is truncated or damaged"):
        opened(with_more(tmp_path / "s.tar", more))


def test_links_are_followed_or_refused_but_never_dropped(tmp_path):
    def links(key, target):
        return b"".join(header(f"{key}.{field}", tarfile.SYMTYPE, link=f"{target}.{field}") for field in "ab")

    harmless = header("latest", tarfile.SYMTYPE, link="/away") + header("1.a", tarfile.LNKTYPE, link="1.a")
    shards = opened(with_more(tmp_path / "chain.tar", links(3, 2) + links(2, 1) + harmless))
    assert contents(shards) == {key: ["1-a", "1-b"] for key in "123"}
    with pytest.raises(DataError, match=r"'2\.a' is a link to a file outside the tar"):
        opened(with_more(tmp_path / "away.tar", links(2, "/away/2")))


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_MEMBERS", 3)
    with pytest.raises(DataError, match="more than the 3 members"):
        opened(write_tar(tmp_path / "many.tar", members([1, 2])))
    monkeypatch.setattr(copies, "ALWAYS_UNPACKED", 1 << 20)
    before = set(cache_folder("unpacked").glob("*.tar*"))
    with pytest.raises(DataError, match=r"bomb\.tgz unpacks to more than 1,048,576 bytes"):
        opened(write_tar(tmp_path / "bomb.tgz", members([1], pad=1 << 20), "w:gz"))
    assert set(cache_folder("unpacked").glob("*.tar*")) == before
    assert encoding.decoded("json", b"[" * 100 + b"]" * 100)
    for depth in (101, 10**6):
        with pytest.raises(DataError, match="nested more than 100"):
            encoding.decoded("json", b"[" * depth + b"]" * depth)


def test_only_the_latest_copy_of_a_compressed_shard_is_kept(tmp_path):
    old = opened(write_tar(tmp_path / "s.tgz", members([1]), "w:gz")).readable[0].location.url
    assert contents(opened(write_tar(tmp_path / "s.tgz", members([2, 3]), "w:gz"))) == expected([2, 3])
    assert not os.path.exists(old)


def test_copies_take_half_of_the_disk_and_only_those_of_ended_jobs_give_way(tmp_path, monkeypatch):
    def copies_kept():
        return set(tmp_path.glob("cache/unpacked/*.tar*")) - {mine}

    def usage(folder):
        return SimpleNamespace(free=500_000 - sum(path.stat().st_blocks * 512 for path in copies_kept()))

    def earlier_job():
        shutil.disk_usage = usage
        assert [contents(opened(path)) for path in paths[:2]] == [expected([0]), expected([1])]

    monkeypatch.setenv("LDK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", usage)
    (mine := tmp_path / "cache/unpacked/train.tar").parent.mkdir(parents=True)
    os.utime(write_tar(mine, members([9])), (0, 0))
    paths = [write_tar(tmp_path / f"{number}.tgz", members([number], pad=50_000), "w:gz") for number in range(3)]
    run_ranks(earlier_job, 1, timeout=60)
    running = [opened(path) for path in paths[1:]]
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7 * 24 * 3600)
    with pytest.raises(DataError, match=r"0\.tgz to the cache.*half of the disk"):
        opened(paths[0])
    assert list(map(contents, running)) == [expected([1]), expected([2])]
    assert len(copies_kept()) == 2 and mine.exists()


def test_a_shard_beside_its_compressed_copy(tmp_path):
    (tmp_path / "s.tar.gz").write_bytes(gzip.compress(write_tar(tmp_path / "s.tar", members([1])).read_bytes()))
    with pytest.raises(DataError, match="hold the same samples"):
        opened(tmp_path)


def test_another_process_never_numbers_the_samples_otherwise(tmp_path):
    shards = opened(write_tar(tmp_path / "s.tar", members([1, 2])))
    write_tar(tmp_path / "s.tar", members([2, 1]))
    with pytest.raises(DataError, match="has changed"):
        contents(shards)
    with pytest.raises(DataError, match="has changed since this run began"):
        pickle.loads(pickle.dumps(shards))


def test_no_name_leads_outside(tmp_path):
    keys = ["../" * 20 + f"{tmp_path}/up", f"{tmp_path}/root"]
    assert len(contents(opened(write_tar(tmp_path / "s.tgz", members(keys), "w:gz")))) == 2
    assert os.listdir(tmp_path) == ["s.tgz"]
    with tarfile.open(*write_shards([{"__key__": key, "cls": 1} for key in keys], tmp_path / "out")) as tar:
        assert not [name for name in tar.getnames() if name.startswith("/") or ".." in name]
    with pytest.raises(DataError, match="cannot be part of a file's name"):
        write_shards([{"x/../../a.txt": "text"}], tmp_path / "other")


def mutated(data, rng, stop):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(stop // 512) * 512 + rng.choice([0, 1, 124, 130, 134, 156, 157, 345, rng.randrange(512)])
        data[at] = rng.choice([*b"\0\xff\x80-/.0127LKSxg", rng.randrange(256)])
    return data


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_fuzzed_tars_are_read_or_refused(tmp_path, form):
    rng, refused = random.Random(form), 0
    packed = [*members([1, LONG]), ("3.a", "1.a"), ("3.b", "1.b")]
    whole = write_tar(tmp_path / "s.tar", packed, format=form).read_bytes()
    for number in range(200):
        data = mutated(whole, rng, len(whole.rstrip(b"\0")))
        for at in range(0, len(data), 512):  # mend the checksums, or little would get past them
            if data[at + 257 : at + 262] == b"ustar":
                data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
        (path := tmp_path / f"{number}.tar").write_bytes(data)
        try:
            shards = opened(path)
            assert all(shards.read(at, role) in data for at in range(len(shards)) for role in "ab")
        except DataError:
            refused += 1
    assert 20 < refused < 180


def test_fuzzed_indexes_never_give_other_data(tmp_path):
    rng, (shard,) = random.Random(0), find_shards(write_tar(tmp_path / "s.tar", members(range(40))))
    index.write_index(shard)
    stored = (tmp_path / "s.tar.ldk").read_bytes()
    true, plain = index._parsed(stored, shard), gzip.decompress(stored)
    for _ in range(500):
        found = index._parsed(bytes(mutated(stored, rng, len(stored))), shard)
        assert found is None or found.equals(true)
        found = index._parsed(gzip.compress(mutated(plain, rng, len(plain)), 1), shard)  # as a faulty writer would
        assert found is None or all(512 <= row["offset"] <= shard.size - row["size"] for row in found.to_pylist())
