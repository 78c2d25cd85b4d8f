"""`gather`, the check on `all_gather`, and equal batches for the code that needs them."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import ModelParallelStrategy
from torchmetrics import CatMetric, Metric, SumMetric

from lightning_data_kit import DataError, gather
from lightning_data_kit.engine.ranks.collectives import backend_device
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, quiet_trainer

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64]


def test_without_a_process_group_the_tensor_comes_back():
    rows = torch.ones(3, 2)
    assert gather(rows) is rows
    assert gather(torch.tensor(4)).tolist() == [4]
    with pytest.raises(DataError, match=r"torch\.cat"):
        gather([rows])


@pytest.mark.parametrize(
    ("config", "held", "expected"),
    [("cuda:nccl", [], "cuda"), ("cpu:gloo,cuda:nccl", ["cuda"], "cuda"), ("cpu:gloo,cuda:gloo", ["mps"], "cpu")],
)
def test_tensors_travel_on_a_device_that_the_backend_serves(monkeypatch, config, held, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert backend_device(None, held).type == expected


def test_any_numbers_of_rows():
    def run():
        dist.init_process_group("gloo")
        rank, random = dist.get_rank(), torch.Generator().manual_seed(0)
        for trial in range(28):
            counts = torch.randint(3, (3,), generator=random).tolist()
            shape = (sum(counts), *[(), (1,), (2, 3), (0,)][trial % 4], 2)
            whole = torch.randint(3, shape, generator=random).to(DTYPES[trial % 7])[..., 0]  # not contiguous
            with torch.inference_mode(trial % 3 == 0):
                torch.testing.assert_close(gather(whole.split(counts)[rank]), whole, rtol=0, atol=0)
        assert gather(torch.tensor(rank)).tolist() == [0, 1, 2]
        large = gather(torch.full((rank, 2), 2**40 + 1) if rank else torch.empty(0))
        assert large.tolist() == [[2**40 + 1] * 2] * 3
        with pytest.raises(DataError, match=r"\[1, 1\], \[1, 2\], \[1, 3\]"):
            gather(torch.ones(1, rank + 1))
        pair = dist.new_group([0, 2])
        assert rank == 1 or gather(torch.tensor([rank]), pair).tolist() == [0, 2]

        rows = torch.ones(rank, 2, requires_grad=True) if rank else torch.empty(0)
        (gather(rows) * torch.arange(3)[:, None] * (rank + 1)).sum().backward()
        return rank and rows.grad[:, 0].tolist()

    assert run_ranks(run, 3, timeout=90) == [0, [0], [6, 12]]


class Contrastive(Model):
    def __init__(self, join):
        super().__init__(lr=0.3)
        self.join = join

    def training_step(self, batch):
        views = batch["x"] * self.weight, batch["x"].cos() + self.weight
        first, second = (self.join(self, view) for view in views)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def trained(devices, join=lambda _, rows: gather(rows), **arguments):
    model = Contrastive(join)
    quiet_trainer(devices=devices, max_epochs=1).fit(model, Numbers(21, val=None, global_batch_size=6, **arguments))
    return model.weight.tolist()


def test_contrastive_training_equals_one_process():
    def run():
        stacked = lambda model, rows: model.all_gather(rows, sync_grads=True).flatten(0, 1)  # noqa: E731
        with pytest.raises(DataError, match=r"rank 0 has .* \[2, 2\] and rank 1 has .* \[1, 2\].*kit\.gather\("):
            trained(2, stacked)
        return trained(2), trained(2, stacked, drop_last=True)

    expected = pytest.approx(trained(1), abs=1e-5), pytest.approx(trained(1, drop_last=True), abs=1e-5)
    assert expected[0] != [1, 1]
    assert run_ranks(run, 2, timeout=90) == [expected] * 2


class Calling(Model):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def validation_step(self, batch):
        self.evaluated.append(self.call(self, batch["id"]))


def test_all_gather_is_checked_and_left_as_it_was():
    def run():
        def patchable():
            return Metric._sync_dist, pl.LightningModule.all_gather, vars(trainer.strategy).get("all_gather")

        trainer, data = quiet_trainer(devices=2), Numbers(30, val=list(range(21)), batch_size=4)
        before = patchable()
        for call in (
            lambda model, ids: model.all_gather(ids),
            lambda model, ids: model.all_gather({"ids": ids}),
            lambda model, ids: model.all_gather(ids.tolist()),
            lambda model, ids: model.trainer.strategy.all_gather(ids),
        ):
            with pytest.raises(DataError, match=r"lightning_data_kit\.gather"):
                trainer.validate(Calling(call), data, verbose=False)
            assert patchable() == before
        trainer.validate(model := Calling(lambda model, ids: model.all_gather([ids[0], 7])), data, verbose=False)
        assert patchable() == before
        assert [part.tolist() for part in model.evaluated[0]] == [[0, 1], [7, 7]]
        quiet_trainer(devices=1).validate(model := Calling(lambda _, ids: gather(ids)), data, verbose=False)
        assert torch.cat(model.evaluated).tolist() == list(range(21))  # although the process group lives on

    run_ranks(run, 2, timeout=90)


def test_tensor_parallel_peers_count_once():
    class Sharded(Calling):
        def configure_model(self):
            self.metrics = {"ids": CatMetric(), "total": SumMetric()}

        def on_validation_epoch_end(self):
            self.results = [metric.compute().tolist() for metric in self.metrics.values()]

    def step(model, ids):
        for metric in model.metrics.values():
            metric.update(ids)
        return gather(ids)

    def run():
        model, data = Sharded(step), Numbers(30, val=list(range(7)), batch_size=2)
        quiet_trainer(devices=4, strategy=ModelParallelStrategy(2, 2)).validate(model, data, verbose=False)
        return sorted(torch.cat(model.evaluated).tolist()), *model.results

    assert run_ranks(run, 4) == [([*range(7)], [*range(7)], 21)] * 4


def test_accelerate_gathers_each_sample_once():
    def run():
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        data = Numbers(42, val=list(range(21)), batch_size=4, drop_last=True, seed=0)
        trained = [accelerator.gather_for_metrics(batch["id"]) for batch in accelerator.prepare(data.loader("train"))]
        assert [len(ids) for ids in trained] == [8, 8] and len(torch.cat(trained).unique()) == 16
        joined, objects, padded = [], [], []
        for batch in data.loader("val"):
            ids = batch["id"]
            joined += gather(ids).tolist()
            objects += accelerator.gather_for_metrics(ids.tolist(), use_gather_object=True)
            ids, real = accelerator.gather_for_metrics(accelerator.pad_across_processes((ids, torch.ones_like(ids))))
            padded += ids[real.bool()].tolist()
        return list(map(sorted, (joined, objects, padded)))

    assert run_ranks(run, 2) == [[list(range(21))] * 3] * 2
