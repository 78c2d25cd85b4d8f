import copy
import functools
import multiprocessing
import shutil

import numpy as np
import pytest
import torch

from examples import segmentation
from lightning_data_kit import Augment, DataError, ResumeError, SegmentationDataModule, write_shards
from lightning_data_kit.cli import main as ldk
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.images import shards as image_shards
from lightning_data_kit.storage.shards import table
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import quiet_trainer
from tests.servers import http_server, s3_server
from tests.tars import encoded, pair, pair_members, pair_shards, write_tar

AUGMENT = Augment(hflip=0.5, crop=(0.5, 1), brightness=0.2)
QUIET = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]


def seen(loader):
    return [(batch.ids.tolist(), batch.images.sum().item(), batch.masks.sum().item()) for batch in loader]


def padded_shards(folder, shards, count, size, first=0):
    """Write shards of small pictures whose files are long."""
    image, mask = map(encoded, pair(0, (8, 8)))
    for shard in range(first, first + shards):
        fields = {"png": image + bytes(size), "mask.png": mask}
        write_tar(
            folder / f"{shard}.tar", [(f"{shard}-{n}.{f}", data) for n in range(count) for f, data in fields.items()]
        )
    return folder


@pytest.mark.timeout(200)
def test_contract(tmp_path):
    folder = pair_shards(tmp_path, [5, 1, *[2] * 18])  # enough runs for the order that keeps them together
    make = functools.partial(SegmentationDataModule, folder, test=0.2, predict=folder / "part-0.tar", image_size=16)
    check_datamodule(functools.partial(make, train_transforms=AUGMENT))


def test_one_shard_for_eight_ranks_and_for_two_workers(tmp_path):
    module = SegmentationDataModule(pair_shards(tmp_path, [43]), batch_size=2, num_workers=0)
    for split in ("train", "val"):
        with_workers = SegmentationDataModule(tmp_path, batch_size=2, num_workers=2).loader(split)
        assert seen(with_workers) == seen(copy.copy(module).loader(split))
        ranks = [seen(copy.copy(module).loader(split, rank=rank, world_size=8)) for rank in range(8)]
        assert len({len(steps) for steps in ranks}) == 1
        assert sorted(n for steps in ranks for ids, *_ in steps for n in ids) == module.indices(split).tolist()


@pytest.mark.parametrize("world_size", [1, 2])
def test_shards_of_one_class_each_give_whole_epochs_of_mixed_batches(tmp_path, world_size):
    shards = padded_shards(tmp_path, 20, 20, 0)

    def epochs():
        torch.distributed.init_process_group("gloo")
        module = SegmentationDataModule(shards, val=None, global_batch_size=32, num_workers=1)
        loader = module.train_dataloader()
        return [[batch.ids.tolist() for batch in loader] for _ in range(2)]

    first, second = (
        [np.concatenate(step) for step in zip(*ranks, strict=True)]
        for ranks in zip(*run_ranks(epochs, world_size), strict=True)
    )
    for steps in (first, second):
        assert sorted(n for step in steps for n in step) == list(range(400))
        assert min(len({n // 20 for n in step}) for step in steps[:-1]) >= 14  # a full permutation has 16 on average
    assert max(len(set(one) & set(other)) for one in first for other in second) < 12


def test_the_same_batches_from_anywhere_and_by_any_start_method(tmp_path):
    folder = pair_shards(tmp_path, [2] * 20)

    def epoch(shards, **arguments):
        return seen(
            SegmentationDataModule(shards, batch_size=8, train_transforms=AUGMENT, **arguments).train_dataloader()
        )

    def spawned():
        multiprocessing.set_start_method("forkserver", force=True)
        multiprocessing.set_forkserver_preload(["lightning_data_kit.segmentation"])
        return epoch(url, num_workers=1, cache=False)

    with http_server(folder) as server:
        url = server.url
        assert epoch(folder, num_workers=0) == epoch(url, num_workers=2) == run_ranks(spawned, 1, timeout=100)[0]
    assert epoch(folder, num_workers=0) != epoch(folder, num_workers=0, shuffle="global")


def test_resumes_at_another_batch_size(tmp_path):
    make = functools.partial(SegmentationDataModule, pair_shards(tmp_path, [2] * 20), val=None, num_workers=0)
    first, second = make(batch_size=4), make(batch_size=3)
    whole = [n for ids, *_ in seen(make(batch_size=4).train_dataloader()) for n in ids]
    for _ in zip(range(3), first.train_dataloader(), strict=False):
        pass
    second.load_state_dict(first.state_dict())
    assert [n for ids, *_ in seen(second.train_dataloader()) for n in ids] == whole[12:]


@pytest.fixture
def small_runs(monkeypatch):
    """Make 20 MiB behave as 640 would."""
    monkeypatch.setattr(table, "RUN_BYTES", table.RUN_BYTES // 32)
    monkeypatch.setattr(image_shards, "CUT_IN_RUNS_FROM", image_shards.CUT_IN_RUNS_FROM // 32)


@pytest.mark.parametrize("separate", [True, False])
def test_each_rank_fetches_its_share_in_runs(tmp_path, small_runs, separate):
    padded_shards(tmp_path, 5, 500, 6000)
    with http_server(tmp_path) as server:
        shards, val = (f"{server.url}/{{0..3}}.tar", f"{server.url}/4.tar") if separate else (server.url, 0.2)
        module = SegmentationDataModule(shards, val=val, global_batch_size=48, cache=False)
        module.setup()
        for split, world_size, workers in [("train", 3, 0), ("train", 8, 2), ("train", 16, 0), ("val", 4, 0)]:
            server.served.clear()
            module.num_workers = workers
            count = sum(len(batch.ids) for batch in module.loader(split, rank=1, world_size=world_size))
            sizes = [size for _, size in server.served]
            assert sum(sizes) < 1.05 * count * (tmp_path / "0.tar").stat().st_size / 500
            assert np.mean(sizes) > 0.6 * table.RUN_BYTES


def test_what_is_decoded_is_not_fetched_again(tmp_path):
    with http_server(pair_shards(tmp_path)) as server:
        loader = SegmentationDataModule(server.url, disk_cache_gb=0, num_workers=0).train_dataloader()
        seen(loader), server.served.clear(), seen(loader)
        assert not server.served


def test_more_data_moves_few_samples_of_a_cut_in_runs(tmp_path, small_runs):
    def held_out(**arguments):
        module = SegmentationDataModule(tmp_path, **arguments)
        return {run_of(module).source("train").names[index] for index in module.indices("val")}

    padded_shards(tmp_path, 10, 200, 6000, first=1)
    before = held_out()
    assert len({name.partition("-")[0] for name in held_out(group_by="shard")}) == 2
    padded_shards(tmp_path, 1, 20, 6000)
    assert abs(len(before) - 400) < 6 and len(before ^ held_out()) < 25


def test_a_subclass_with_samples_of_its_own():
    class Arrays(SegmentationDataModule):
        def read(self, data):
            return [{"image": image, "mask": mask.astype(np.int64)} for image, mask in map(pair, range(data))]

    module = Arrays(5, image_size=32, num_workers=0)
    assert module.num_classes == 3
    assert next(iter(module.train_dataloader())).masks.unique().tolist() == [0, 1, 2, 255]
    with pytest.raises(DataError, match=r"mask of '\d' cannot be used: it holds 2"):
        seen(Arrays(5, num_classes=2, num_workers=0).train_dataloader())


def test_held_out_shards_are_not_trained_on(tmp_path):
    with pytest.raises(DataError, match=r"also trained on:\n.*part-2\.tar"):
        SegmentationDataModule(pair_shards(tmp_path), val=tmp_path / "part-2.tar").setup("fit")


def test_predicts_from_a_checkpoint_without_the_training_shards(tmp_path):
    module = SegmentationDataModule(pair_shards(tmp_path / "train"), image_size=16, num_workers=0)
    model, trainer = segmentation.UNet(module.num_classes, width=4), quiet_trainer(max_epochs=1)
    trainer.fit(model, datamodule=module)
    trainer.save_checkpoint(saved := tmp_path / "last.ckpt")
    shutil.rmtree(tmp_path / "train")
    new = write_tar(tmp_path / "new.tar", pair_members([1])[:1])
    loaded = SegmentationDataModule.load_from_checkpoint(saved, predict=new, weights_only=True)
    assert loaded.classes == ["0", "1", "2"]
    assert quiet_trainer().predict(model, datamodule=loaded)[0]["0001"].shape == (24, 32)
    with pytest.raises(ResumeError, match="num_classes=3"):
        SegmentationDataModule.load_from_checkpoint(saved, predict=new, num_classes=5)


def fitted(example, root, *arguments):
    config = example.__file__.replace(".py", ".yaml")
    cli = example.main(["fit", f"--config={config}", f"--trainer.default_root_dir={root}", *QUIET, *arguments])
    return cli.trainer.callback_metrics["val_accuracy"].item()


def unet_accuracies(folder, root, *arguments):
    """Train from YAML: in one process from a folder, and in two from S3."""

    def run(name, *own):
        return lambda: fitted(segmentation, root / name, "--data.num_workers=0", *arguments, *own)

    with s3_server(folder) as options:
        remote = ["--data.shards=s3://bucket", f"--data.storage_options={options}", "--trainer.devices=2"]
        return run_ranks(run("one", f"--data.shards={folder}"), 1) + run_ranks(run("two", *remote), 2)


@pytest.mark.timeout(280)
def test_unet_example(tmp_path):
    write_shards(map(pair, range(30)), tmp_path / "shards", samples_per_shard=10)
    small = ["--trainer.max_epochs=10", "--data.image_size=[24,32]", "--model.width=8"]
    assert min(unet_accuracies(tmp_path / "shards", tmp_path, *small)) > 0.85
    assert "dummy-secret" not in str(torch.load(next(tmp_path.glob("two/**/*.ckpt")), weights_only=True))


@pytest.mark.timeout(280)
def test_unet_example_on_camvid(real_data, tmp_path):
    assert ldk(["shard", f"{real_data}/camvid/val", f"{real_data}/camvid/valannot", f"{tmp_path}/shards"]) == 0
    accuracies = unet_accuracies(tmp_path / "shards", tmp_path, "--trainer.max_epochs=8", "--data.image_size=[48,64]")
    assert min(accuracies) > 0.65
