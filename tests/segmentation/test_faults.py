import contextlib
import os
import resource
import time

import lightning.pytorch as pl
import pytest
import s3fs
import torch

from lightning_data_kit import DataError, SegmentationDataModule, write_shards
from lightning_data_kit.storage import remote
from lightning_data_kit.storage.shards import index, read_ahead
from lightning_data_kit.testing import run_ranks
from tests.helpers import quiet_trainer
from tests.servers import http_server, s3_server
from tests.tars import encoded, pair, pair_members, pair_shards, write_tar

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


def array_shard(path, numbers, shift=0):
    """Write members without dates, whose sizes do not follow their content: any two such tars have the same headers."""
    fields = ("image.npy", "mask.npy")
    members = [(f"{n}.{f}", encoded(a, "npy")) for n in numbers for f, a in zip(fields, pair(n + shift), strict=True)]
    return write_tar(path, members)


@pytest.mark.parametrize("served", [False, True])
def test_a_shard_is_replaced_by_one_with_the_same_headers(tmp_path, served):
    os.utime(array_shard(tmp_path / "s.tar", range(4)), (0, 0))
    with http_server(tmp_path) as server:
        loader = made(server.url if served else tmp_path).loader("train")
        assert sorted(ids_of(loader)) == [0, 1, 2, 3]
        array_shard(tmp_path / "s.tar", range(4), shift=100)
        with pytest.raises(DataError, match=r"s\.tar has been replaced"):
            ids_of(loader)


def test_our_own_shards_may_be_touched_but_not_replaced(tmp_path):
    def written(name, number):
        return write_shards([dict(zip(("image.npy", "mask.npy"), pair(number), strict=True))], tmp_path / name)[0]

    loader = made(path := written("first", 0)).loader("train")
    os.utime(path, (0, 0))
    assert ids_of(loader) == [0]
    os.replace(written("second", 100), path)
    with pytest.raises(DataError, match="has changed since it was indexed"):
        ids_of(loader)


class Recorder(pl.LightningModule):
    """Keeps each epoch's ids, and has the first rank call ``harm`` between the epochs."""

    def __init__(self, harm):
        super().__init__()
        self.harm, self.epochs, self.weight = harm, [], torch.nn.Parameter(torch.ones(()))

    def on_train_epoch_start(self):
        self.epochs.append([])

    def training_step(self, batch):
        self.epochs[-1] += ids_of([batch])
        return self.weight**2

    def on_train_epoch_end(self):
        self.trainer.strategy.barrier()
        if self.global_rank == self.current_epoch == 0:
            self.harm()
        self.trainer.strategy.barrier()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def epochs_from_s3(options, ranks, harm=lambda: None, **arguments):
    """Return the ids of each of two epochs, over all ranks, which must each have had as many."""

    def fit():
        model, module = Recorder(harm), made("s3://bucket", storage_options=options, **arguments)
        quiet_trainer(max_epochs=2, devices=ranks, limit_val_batches=0).fit(model, datamodule=module)
        return model.epochs

    epochs = list(zip(*run_ranks(fit, ranks), strict=True))
    assert {len(own) for epoch in epochs for own in epoch} == {48 // ranks}
    return [sorted(n for own in epoch for n in own) for epoch in epochs]


@pytest.fixture
def bucket(tmp_path):
    """The options and the upcoming faults of an S3 server with 48 samples, of which 46 and 47 are in ``1.tar``."""
    array_shard(tmp_path / "data/0.tar", range(46)), array_shard(tmp_path / "data/1.tar", [46, 47])
    with s3_server(tmp_path / "data", faults := []) as options:
        yield options, faults


@pytest.mark.parametrize("ranks", [1, 2])
def test_s3_that_is_busy_or_hangs_up_costs_no_sample(bucket, ranks):
    options, faults = bucket
    faults += [503, None, "drop", None, None, "drop", None, None, None, 503, "drop"]
    assert epochs_from_s3(options, ranks) == [list(range(48))] * 2
    assert not faults


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("kept", "message"), [(3000, "gone from 10,240 to 3,000 bytes"), (None, "been replaced")])
def test_an_s3_object_is_cut_or_replaced_in_mid_run(tmp_path, bucket, ranks, kept, message):
    options, other = bucket[0], array_shard(tmp_path / "other.tar", [46, 47], shift=100).read_bytes()[:kept]

    def harm():
        s3fs.S3FileSystem(**options).pipe("bucket/1.tar", other)

    if ranks == 1:
        with pytest.raises(AssertionError, match=rf"DataError: .*'4[67]'.*s3://bucket/1\.tar has {message}"):
            epochs_from_s3(options, ranks, harm)
    else:
        first, second = epochs_from_s3(options, ranks, harm, on_error="skip")
        assert first == list(range(48)) and set(second) == set(range(46))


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
