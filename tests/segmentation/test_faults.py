import contextlib
import os
import resource
import time

import pytest

from lightning_data_kit import DataError, SegmentationDataModule, write_shards
from lightning_data_kit.storage import remote
from lightning_data_kit.storage.shards import index, read_ahead
from lightning_data_kit.testing import run_ranks
from tests.servers import http_server
from tests.tars import pair, pair_members, pair_shards, write_tar

pytestmark = pytest.mark.timeout(120)

HARMS = {
    "vanished": os.remove,
    "truncated": lambda path: os.truncate(path, 700),
    "overwritten": lambda path: path.write_bytes(b"?" * path.stat().st_size),
    "corrupt pixels": lambda path: path.write_bytes(path.read_bytes().replace(b"IDATx", b"IDAT?")),
}


def made(shards, **options):
    defaults = {"val": None, "num_classes": 3, "batch_size": 4, "num_workers": 0, "cache": False}
    return SegmentationDataModule(shards, **defaults | options)


def ids_of(batches):
    """Return the ids, of which each must have come with its own image and mask."""
    ids = []
    for batch in batches:
        assert (batch.images[:, 2, 0, 0] * 255).round().tolist() == (batch.ids % 256).tolist()
        assert ((batch.images[:, 0] * 2.55).round() == batch.masks).all()
        ids += batch.ids.tolist()
    return ids


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(("served", "workers"), [(False, 0), (False, 1), (True, 1)])
def test_a_shard_is_harmed_in_mid_epoch(tmp_path, monkeypatch, harm, on_error, served, workers):
    monkeypatch.setattr(read_ahead, "AHEAD", 1)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)
    folder, options = pair_shards(tmp_path, [23, 23, 2]), {"on_error": on_error, "num_workers": workers}
    with http_server(folder) if served else contextlib.nullcontext() as server:
        loader = made(server.url if served else folder, shuffle=False, **options).loader("train")
        first = next(batches := iter(loader))
        HARMS[harm](folder / "part-2.tar")
        if on_error == "raise":
            with pytest.raises(DataError, match=r"(?s)'0046'.*part-2\.tar"):
                ids_of(batches)
        else:
            ids = ids_of([first, *batches])
            assert len(ids) == 48 and set(ids) == set(range(46)) and set(loader.skipped) == {46, 47}
        loader.close()


def test_two_ranks_stay_level_past_a_vanished_shard(tmp_path):
    module = made(pair_shards(tmp_path / "train", [46, 2]), val=tmp_path / "train", on_error="skip")
    module.setup()
    os.remove(tmp_path / "train/part-1.tar")

    def steps(rank):
        loaders = (module.loader(split, rank=rank, world_size=2) for split in ("train", "val"))
        return [[ids_of([batch]) for batch in loader] for loader in loaders]

    trains, vals = zip(steps(0), steps(1), strict=True)
    assert [list(map(len, train)) for train in trains] == [[4] * 6] * 2
    assert len(vals[0]) == len(vals[1]) and sorted(n for val in vals for ids in val for n in ids) == list(range(46))


def test_more_shards_than_descriptors(tmp_path):
    for number in range(260):
        write_tar(tmp_path / f"{number}.tar", pair_members([number]), "w" if number % 4 else "w:gz")

    def epochs():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        return [sorted(ids_of(made(where, batch_size=64, cache="auto").loader("train"))) for where in (tmp_path, url)]

    with http_server(tmp_path) as server:
        url = f"{server.url}/{{0..259}}.tar"
        assert run_ranks(epochs, 1, timeout=100) == [[list(range(260))] * 2]


def test_a_full_disk(tmp_path):
    folder, packed = pair_shards(tmp_path / "data"), write_tar(tmp_path / "s.tgz", pair_members([0]), "w:gz")

    def run():
        os.environ["LDK_CACHE_DIR"] = str(tmp_path / "cache")
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, resource.RLIM_INFINITY))  # writes past this size fail
        try:
            for where in (folder, url):
                module = made(where, cache="folder", num_classes=None)
                assert module.num_classes == 3 and sorted(ids_of(module.loader("train"))) == list(range(30))
            with pytest.raises(DataError, match=r"Could not copy .*s\.tgz to the cache.*LDK_CACHE_DIR"):
                made(packed).setup()
            with pytest.raises((DataError, OSError), match="too large"):
                write_shards(map(pair, range(3)), tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    with http_server(folder) as server:
        url = server.url
        run_ranks(run, 1, timeout=60)
    assert not os.listdir(tmp_path / "out") and not list(tmp_path.glob("cache/*/.*.*.*"))


def test_two_jobs_index_read_only_shards_once(tmp_path):
    folder = pair_shards(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}

    def job():
        scan, scanned = index.scan, []
        index.scan = lambda *given: scanned.append(time.sleep(0.2)) or scan(*given)
        return sorted(ids_of(made(folder).loader("train", rank=0, world_size=1))), len(scanned)

    folder.chmod(0o555)
    assert sorted(run_ranks(job, 2, timeout=60)) == [(list(range(30)), 0), (list(range(30)), 3)]
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    folder.chmod(0o755)
