import os
import time

import numpy as np
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.storage import remote
from lightning_data_kit.storage.shards import Shards, find_shards, index, read_ahead
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.testing import run_ranks
from tests.servers import http_server, s3_server
from tests.storage.shards.test_reading import TEXTS, contents, expected, members, opened
from tests.tars import write_tar


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        write_tar(tmp_path / "data" / f"{number}.tar", members(range(4 * number, 4 * number + 4), pad=20_000))
    return tmp_path / "data"


@pytest.fixture
def server(folder):
    with http_server(folder) as server:
        yield server


def cached(server, tmp_path, limit=1 << 30, names="{0..2}"):
    return Shards(find_shards(f"{server.url}/{names}.tar"), TEXTS, DiskCache(tmp_path / "kept", limit))


@pytest.mark.parametrize("pattern", ["", "/", "/*.tar", "/{0..2}.tar", "/{0..2}.tar?token=secret"])
def test_http(server, folder, pattern):
    shards = opened(server.url + pattern)
    assert contents(shards) == expected(range(12))
    assert shards.fingerprint == opened(folder).fingerprint


def test_s3(folder):
    write_tar(folder / "3.tar.gz", members([12]), "w:gz")
    write_tar(folder / "val" / "0.tar", members([99]))
    with s3_server(folder) as options:
        for where in ("s3://bucket/val", "s3://bucket/val/"):
            assert contents(opened(where, **options)) == expected([99])
        for file in find_shards("s3://bucket/{0..1}.tar", options):
            index.write_index(file)
        for where in ("s3://bucket", "s3://bucket/*.tar*"):
            assert contents(opened(where, **options)) == expected(range(13))
        with pytest.raises(DataError, match=r"s3://bucket/9\.tar does not exist"):
            opened("s3://bucket/9.tar", **options)


@pytest.mark.parametrize("fault", [503, 429, "drop", "short", "hang"])
def test_passing_faults_are_retried(server, fault, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT", 0.3 if fault == "hang" else 60)
    server.faults.extend([fault, None, None, fault])
    shards = opened(f"{server.url}/0.tar")
    server.faults.extend([fault, fault])
    assert contents(shards) == expected(range(4))
    assert not server.faults


def test_a_busy_server_is_not_a_missing_shard(server):
    server.head_faults.append(503)
    server.faults.append(503)
    assert len(opened(f"{server.url}/0.tar")) == 4


@pytest.mark.parametrize(("status", "attempts"), [(503, remote.ATTEMPTS), (403, 1)])
def test_retries_are_bounded_and_keep_secrets(server, status, attempts):
    shards = opened(f"{server.url}/0.tar?token=secret")
    server.faults.extend([status] * 100)
    with pytest.raises(DataError, match=rf"0\.tar.*{status}") as caught:
        shards.read(0, "a")
    assert len(server.faults) == 100 - attempts
    assert "secret" not in str(caught.value)


def test_abandoned_requests_do_not_keep_the_process_alive(server, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 60)
    shards = opened(server.url)
    server.faults.append(503)
    with remote.request_pool() as pool:
        reading = pool.submit(shards.read, 0, "a")
        while server.faults:
            time.sleep(0.01)
    assert "in 1 attempts" in str(reading.exception(timeout=20))


def test_a_server_that_ignores_ranges_sends_each_shard_about_once(folder):
    with http_server(folder, ranges=False) as server:
        assert contents(opened(server.url)) == expected(range(12))
        assert len(server.served) == 4


def test_with_an_index_beside_it_no_shard_is_fetched_to_start(server, folder):
    for file in find_shards(folder):
        index.write_index(file)
    assert len(opened(server.url)) == 12
    assert sum(size for _, size in server.served) < (folder / "0.tar").stat().st_size / 10


def test_a_changed_remote_shard_is_indexed_again(server, folder):
    opened(server.url)
    os.utime(write_tar(folder / "0.tar", members([20, 21, 22, 23], pad=20_000)), (0, 0))
    assert contents(opened(server.url)) == expected([*range(4, 12), 20, 21, 22, 23])


def test_disk_cache_is_shared_between_processes(server, tmp_path):
    shards = cached(server, tmp_path)
    assert run_ranks(lambda: contents(shards), 2, timeout=60) == [expected(range(12))] * 2
    server.served.clear()
    assert contents(shards) == expected(range(12))
    assert not server.served


def test_what_a_crash_left_half_written_is_fetched_again(server, tmp_path):
    contents(shards := cached(server, tmp_path))
    first, second, _ = (tmp_path / "kept").glob("*.shard1")
    with first.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    os.truncate(second, 30_000)
    server.served.clear()
    assert contents(shards) == expected(range(12))
    assert len(server.served) == 1 + 7


def test_disk_cache_keeps_its_limit_and_gives_up_only_idle_shards(server, folder, tmp_path):
    def kept():
        return sorted((tmp_path / "kept").glob("*.shard1"))

    limit = 2 * (folder / "0.tar").stat().st_size
    assert contents(cached(server, tmp_path, limit)) == expected(range(12))
    older, newer = kept()
    contents(cached(server, tmp_path, limit, "2"))
    assert kept() == [older, newer]
    os.utime(older, (0, time.time() - 9000)), os.utime(newer, (0, time.time() - 8000))
    contents(cached(server, tmp_path, limit, "2"))
    assert len(kept()) == 2 and newer in kept() and older not in kept()


@pytest.mark.parametrize("horizon", [100_000, 1 << 30])
def test_read_ahead_gives_each_step_its_own_within_its_memory(server, monkeypatch, horizon):
    monkeypatch.setattr(read_ahead, "HORIZON", horizon)
    monkeypatch.setattr(read_ahead, "AHEAD", 1)
    shards, ids = opened(server.url), np.array([0, 4, 8, 1, 5, 9, 2, 2, 10, 3, 7, 11])
    stretch = read_ahead.Stretch(ids, np.arange(13), np.ones((12, 2), bool))
    server.served.clear()
    held = []
    for step, fetched in enumerate(read_ahead.read_ahead(shards, [stretch])):
        assert {key: data.strip() for key, data in fetched.items()} == {
            (ids[step], role): f"{ids[step]}-{role}".encode() for role in "ab"
        }
        held.append(sum(size for _, size in server.served) - 41_000 * (step + 1))
    assert max(held) < horizon
    assert (len(server.served) <= 4) == (horizon > 100_000)
