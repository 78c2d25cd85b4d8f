import functools
import os

import numpy as np
import pytest
import torch.distributed as dist
import webdataset as wds
from torchvision.transforms import v2

from lightning_data_kit import StreamDataModule
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import flat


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

    check_datamodule(make, world_sizes=())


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
