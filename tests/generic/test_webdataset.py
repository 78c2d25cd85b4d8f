import functools
import gzip
import io
import json
import os
import random
import shutil
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch.distributed as dist
import webdataset as wds
from lightning.pytorch.callbacks import EarlyStopping
from torchvision.transforms import v2

from lightning_data_kit import DataError, StreamDataModule
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import Model, flat, quiet_trainer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with wds.ShardWriter(f"{folder}/%d.tar", maxcount=15, verbose=0) as writer:
        for number in range(37):
            writer.write({"__key__": f"s{number}", "png": np.full((4, 4, 3), number, np.uint8), "cls": number})
    return f"{folder}/{{0..2}}.tar"


def labels_of(loader):
    return [batch[-1].tolist() for batch in loader]


def test_a_shuffled_pipeline_behind_a_pipe_keeps_the_contract(shards):
    def make(**kwargs):
        pipeline = wds.WebDataset(f"pipe:cat {shards}", shardshuffle=3).shuffle(5).decode("pil").to_tuple("png", "cls")
        to_tensor = v2.PILToTensor()
        augment = [v2.ColorJitter(0.5), to_tensor]
        return StreamDataModule(pipeline, train_transforms=augment, eval_transforms=to_tensor, buffer_size=4, **kwargs)

    check_datamodule(make, world_sizes=(2,))


def test_decoding_at_the_end_is_left_to_the_workers_of_the_rank_that_needs_it(shards):
    decoded = []

    def note(key, value):
        decoded.append((key, os.getpid()))

    pipeline = wds.WebDataset(shards, shardshuffle=False).decode(note, only="cls").to_tuple("cls")
    stages = list(pipeline.pipeline)
    make = functools.partial(StreamDataModule, pipeline, val=None, batch_size=4)
    assert len(flat(labels_of(make(num_workers=0).loader("train", rank=1, world_size=2)))) == len(decoded) == 18
    assert len(flat(labels_of(make(num_workers=1).train_dataloader()))) == 37
    assert len(decoded) == 18
    assert pipeline.pipeline == stages
    assert list(make().datapipe()) == [(number,) for number in range(37)]


def test_a_stage_that_drops_samples_stays_in_the_stream(shards):
    def even(label):
        return label if label % 2 == 0 else 1 / 0

    pipeline = wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("cls")
    module = StreamDataModule(pipeline.map_tuple(even, handler=wds.ignore_and_continue), val=None, num_workers=0)
    assert sorted(flat(labels_of(module.train_dataloader()))) == list(range(0, 37, 2))


def test_resampled_shards_repeat(shards):
    def epoch():
        pipeline = wds.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(9).decode().to_tuple("cls")
        return labels_of(StreamDataModule(pipeline, steps_per_epoch=4, buffer_size=4, num_workers=0).train_dataloader())

    assert epoch() == epoch()


def test_its_own_split_by_node_is_off_unless_the_stream_is_sharded(shards):
    def run():
        dist.init_process_group("gloo")
        pipeline = wds.WebDataset(shards, shardshuffle=3, nodesplitter=wds.split_by_node).decode().to_tuple("cls")
        make = functools.partial(StreamDataModule, pipeline, val=None, batch_size=1, num_workers=0)
        return [flat(labels_of(make(sharded=sharded).train_dataloader())) for sharded in (False, True)]

    whole, sharded = zip(*run_ranks(run, 2, timeout=100), strict=True)
    assert sorted(flat(whole)) == sorted(flat(sharded)) == list(range(37))
    assert {label // 15 for label in sharded[1][:10]} == {1}


def labeled(urls, **options):
    return wds.WebDataset(urls, shardshuffle=False, **options).decode().to_tuple("cls")


def each_label(pipeline, split="train", **options):
    module = StreamDataModule(pipeline, **{"val": None, "num_workers": 0, **options})
    return sorted(flat(labels_of(module.loader(split))))


@pytest.mark.parametrize("sharded", [False, True])
def test_one_shard_is_enough_for_more_ranks_and_workers(shards, sharded):
    def run():
        pipeline = labeled(shards.replace("{0..2}", "0"), nodesplitter=wds.split_by_node).map(as_row)
        model, module = Model(), StreamDataModule(pipeline, val=0.3, sharded=sharded, batch_size=2, num_workers=2)
        quiet_trainer(max_epochs=1, devices=2, strategy="ddp").fit(model, datamodule=module)
        return [ids for _, ids in model.trained], model.evaluated

    trained, evaluated = zip(*run_ranks(run, 2, timeout=100), strict=True)
    assert len(trained[0]) == len(trained[1])
    assert all(evaluated)
    assert sorted(flat(flat(trained)) + flat(evaluated)) == list(range(15))


def test_with_epoch_counts_over_all_workers_and_ranks(shards):
    make = functools.partial(StreamDataModule, labeled(shards).with_epoch(37), val=None, batch_size=4, num_workers=2)
    shares = [flat(labels_of(make().loader("train", rank=rank, world_size=2))) for rank in range(2)]
    assert sorted(flat(shares)) == list(range(37))


def as_row(sample):
    return {"id": sample[0], "x": np.ones(2, np.float32)}


def fitted(pipeline, num_workers=0, ckpt_path=None, **limits):
    model, trainer = Model(), quiet_trainer(**limits)
    module = StreamDataModule(pipeline.map(as_row), val=0.3, buffer_size=2, batch_size=2, num_workers=num_workers)
    trainer.fit(model, datamodule=module, ckpt_path=ckpt_path)
    return model, trainer


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ({"max_steps": 30}, 30),
        ({"max_epochs": 2, "limit_train_batches": 20}, 40),
        ({"fast_dev_run": True}, 1),
        ({"max_epochs": 2, "val_check_interval": 5, "callbacks": EarlyStopping("mean_id", patience=1)}, 10),
    ],
)
def test_a_trainer_may_set_the_end_of_a_resampled_pipeline(shards, limits, steps):
    model, _ = fitted(labeled(shards, resampled=True), **limits)
    assert len(model.trained) == steps
    assert not set(model.evaluated) & set(flat(ids for _, ids in model.trained))


def test_a_time_limit_may_set_the_end_of_a_resampled_pipeline(shards):
    assert fitted(labeled(shards, resampled=True), max_epochs=2, max_time={"seconds": 0.5})[1].should_stop


def test_a_resampled_run_that_max_steps_ends_resumes(shards, tmp_path):
    run = functools.partial(fitted, labeled(shards, resampled=True))
    run(max_steps=17)[1].save_checkpoint(tmp_path / "last.ckpt")
    assert run(max_steps=30, ckpt_path=tmp_path / "last.ckpt")[0].trained == run(max_steps=30)[0].trained[17:]


def test_a_loop_of_the_users_own_may_set_the_end_of_a_resampled_pipeline(shards):
    loader = StreamDataModule(labeled(shards, resampled=True), num_workers=0).train_dataloader()
    assert len(list(islice(loader, 9))) == 9


@pytest.fixture(scope="module")
def pipes(tmp_path_factory):
    """Shards too large for a pipe to hold, so that their commands run for as long as they are read."""
    folder = tmp_path_factory.mktemp("pipes")
    with wds.ShardWriter(f"{folder}/%d.tar", maxcount=20, verbose=0) as writer:
        for number in range(360):
            writer.write({"__key__": f"s{number}", "cls": number, "bin": bytes(20_000)})
    return f"pipe:cat {folder}/{{0..17}}.tar"


def commands():
    return sum(child.name() == "cat" for child in psutil.Process().children(recursive=True))


@pytest.mark.parametrize(
    "limits", [{"max_steps": 3, "val_check_interval": 2}, {"max_epochs": 2, "limit_train_batches": 2}]
)
def test_workers_that_start_while_a_pipe_is_read_do_not_keep_its_command_alive(pipes, limits):
    def run():
        fitted(labeled(pipes), num_workers=1, limit_val_batches=1, **limits)
        return commands()

    assert run_ranks(run, 1, timeout=60) == [0]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_only_shards_that_are_being_read_are_open_and_none_once_the_loop_is_left(pipes, num_workers):
    def run():
        module = StreamDataModule(labeled(pipes), buffer_size=2, batch_size=4, num_workers=num_workers)
        loader = module.train_dataloader()
        return [commands() for _ in islice(loader, 3)][-1], commands()

    assert run_ranks(run, 1, timeout=60) == [(16, 0)]


def test_an_epoch_that_would_never_end_is_refused(shards):
    for pipeline in (labeled(shards, resampled=True), labeled(shards).repeat()):
        with pytest.raises(DataError, match=r"never end.*steps_per_epoch"):
            fitted(pipeline, max_epochs=2)
    assert len(each_label(labeled(shards, resampled=True).slice(50))) == 50
    assert each_label(labeled(shards).repeat(2)) == sorted([*range(37)] * 2)


@pytest.mark.parametrize("resampled", [False, True])
def test_evaluation_reads_each_shard_once_however_the_pipeline_repeats(shards, resampled):
    held_out = each_label(labeled(shards), "val", val=0.5)
    assert each_label(labeled(shards, resampled=resampled).with_epoch(100), "val", val=0.5) == held_out
    assert each_label(labeled(shards, resampled=resampled).repeat(), "val", val=0.5, steps_per_epoch=9) == held_out
    assert each_label([0], "val", val=labeled(shards, resampled=resampled).with_epoch(20)) == list(range(20))


def test_shards_come_in_a_new_order_each_epoch_though_webdataset_fixes_its_seed(shards):
    pipeline = wds.WebDataset(shards, shardshuffle=3, seed=1).decode().to_tuple("cls")
    loader = StreamDataModule(pipeline, val=None, buffer_size=1, num_workers=0).train_dataloader()
    assert {labels_of(loader)[0][0] for _ in range(12)} == {0, 15, 30}


PIPELINES = {
    "file": labeled,
    "pipe": lambda path: labeled(f"pipe:cat {path}"),
    "stages": lambda path: wds.DataPipeline(
        wds.SimpleShardList([path]), wds.tarfile_to_samples(), wds.decode(), wds.to_tuple("cls")
    ),
}


@pytest.fixture
def tar(shards):
    """The bytes of the first shard, and where each of its members starts."""
    whole = Path(shards.replace("{0..2}", "0")).read_bytes()
    with tarfile.open(fileobj=io.BytesIO(whole)) as members:
        return whole, [member.offset for member in members]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", PIPELINES)
def test_a_tar_that_is_cut_anywhere_is_an_error(tar, tmp_path, form, pack):
    (whole, starts), path = tar, tmp_path / "shard.tar"
    for size in (0, starts[2], starts[21], starts[-1], *random.Random(0).sample(range(starts[-1]), 6)):
        path.write_bytes(pack(whole[:size]))
        with pytest.raises(DataError, match=r"shard\.tar is cut short"):
            each_label(PIPELINES[form](str(path)))
    path.write_bytes(pack(whole))
    assert each_label(PIPELINES[form](str(path))) == list(range(15))


def test_data_after_a_bad_header_or_the_end_marker_is_an_error(tar, tmp_path):
    (whole, starts), path = tar, tmp_path / "shard.tar"
    for content in (whole[: starts[4]] + b"Completed 1 of 2 parts\n" + whole[starts[4] :], whole + whole):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"shard\.tar is damaged"):
            each_label(labeled(str(path)))


def test_a_command_that_fails_is_not_taken_for_a_cut_tar():
    with pytest.raises(DataError, match=r"exit 22 \(read\)"):
        each_label(labeled("pipe:exec >&-; sleep 0.1; exit 22"))


def test_a_handler_of_the_users_own_still_decides_about_a_cut_tar(tar, tmp_path):
    (whole, starts), path = tar, tmp_path / "shard.tar"
    path.write_bytes(whole[: starts[8]])
    assert each_label(labeled(str(path), handler=wds.ignore_and_continue)) == list(range(4))


@pytest.mark.parametrize("form", ["WebDataset", "DataPipeline"])
def test_shards_that_are_sorted_by_class_are_mixed(tmp_path, form):
    with wds.ShardWriter(f"{tmp_path}/%d.tar", maxcount=40, verbose=0) as writer:
        for number in range(800):
            writer.write({"__key__": f"s{number % 40}", "cls": number})  # every shard has the same keys
    urls = f"{tmp_path}/{{0..19}}.tar"
    pipeline = wds.WebDataset(urls, shardshuffle=20).decode().to_tuple("cls")
    if form == "DataPipeline":
        pipeline = wds.DataPipeline(
            wds.SimpleShardList(urls), wds.tarfile_to_samples(), wds.decode(), wds.to_tuple("cls")
        )
    batches = labels_of(StreamDataModule(pipeline, val=None, buffer_size=8, num_workers=0).train_dataloader())
    assert sorted(flat(batches)) == list(range(800))
    assert min(len({number // 40 for number in batch}) for batch in batches[:19]) >= 14


def test_a_resampled_shard_is_not_read_beside_itself(shards):
    pipeline = (
        wds.WebDataset(shards.replace("{0..2}", "0"), resampled=True, shardshuffle=False).decode().to_tuple("cls")
    )
    module = StreamDataModule(pipeline, val=None, buffer_size=1, batch_size=15, steps_per_epoch=2, num_workers=0)
    assert labels_of(module.train_dataloader()) == [list(range(15))] * 2


def test_a_run_that_read_its_shards_one_after_another_goes_on_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with wds.ShardWriter("%d.tar", maxcount=15, verbose=0) as writer:  # no PNG, whose bytes depend on Pillow's build
        for number in range(37):
            writer.write({"__key__": f"s{number}", "cls": number})
    stored = json.loads(Path(__file__).with_name("stream-state-v1.json").read_text())
    pipeline = wds.WebDataset("{0..2}.tar", shardshuffle=3).decode().to_tuple("cls")
    module = StreamDataModule(pipeline, val=None, buffer_size=4, batch_size=4, num_workers=0)
    module.load_state_dict(stored["state"])
    assert labels_of(module.train_dataloader()) == stored["rest"]


def test_shards_that_have_moved_resume(shards, tmp_path):
    def make(urls):
        pipeline = wds.WebDataset(urls, shardshuffle=3).decode().to_tuple("cls")
        return StreamDataModule(pipeline, buffer_size=4, batch_size=4, num_workers=0)

    stopped, moved = make(shards), make(f"{shutil.copytree(Path(shards).parent, tmp_path / 'moved')}/{{0..2}}.tar")
    batches = iter(stopped.train_dataloader())
    next(batches), next(batches)
    moved.load_state_dict(stopped.state_dict())
    assert labels_of(moved.train_dataloader()) == labels_of(batches)
