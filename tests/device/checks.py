"""What must hold on a GPU. Each check takes one of `gpus` and the folder of `data`. They need none of the test tools.

pytest runs them on the simulated device, and ``make gpu`` on CUDA.
"""

import functools
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import TensorDataset

import lightning_data_kit as ldk
from lightning_data_kit.engine.loading.devices import moved
from tests.device.data import COUNT, MODULES, WITH_V2, Numbered, instances, moving
from tests.helpers import quiet_trainer

A_HANDFUL = 7


def contents(batch, path="batch"):
    """Return a batch's tensors by their place, each with whether it belongs on the CPU."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return {path: (torch.as_tensor(batch), isinstance(batch, np.ndarray))}
    found, on_host = {}, getattr(batch, "on_host", ())
    if isinstance(batch, ldk.Batch):
        lazy = {name: getattr(batch, name) for name in ("mask", "owned_mask") if hasattr(type(batch), name)}
        batch = {name: own for name, own in vars(batch).items() if not name.startswith("_")} | lazy
    items = batch.items() if isinstance(batch, dict) else enumerate(batch) if isinstance(batch, list | tuple) else ()
    for name, value in items:
        for place, (tensor, stays) in contents(value, f"{path}.{name}").items():
            found[place] = tensor, stays or name in on_host
    return found


def assert_same(ours, expected):
    """Compare `contents` from the device with those from the CPU."""
    assert ours and ours.keys() == expected.keys(), (list(ours), list(expected))
    for place, (tensor, stays) in ours.items():
        assert tensor.is_cuda != stays, f"{place} is on {tensor.device}"
        near = (
            {"atol": 0.02 if tensor.dtype == torch.bfloat16 else 1e-4, "rtol": 0} if tensor.is_floating_point() else {}
        )
        torch.testing.assert_close(tensor.cpu(), expected[place][0], msg=f"{place}: {{}}".format, **near)


class Keeper(pl.LightningModule):
    """Keeps the `contents` of each batch, and predicts with a function."""

    def __init__(self, predict=None):
        super().__init__()
        self.weight, self.seen, self.predict = torch.nn.Parameter(torch.ones(())), [], predict

    def training_step(self, batch):
        self.seen.append(contents(batch))
        return self.weight.square()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append(contents(batch))

    def predict_step(self, batch):
        return self.predict(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def assert_trains_alike(gpu, make, model=Keeper, **arguments):
    ours, expected = model(), model()
    arguments = {"max_epochs": 1, "limit_train_batches": 3, "limit_val_batches": 1, **arguments}
    gpu.trainer(**arguments).fit(ours, make(seed=0))
    quiet_trainer(**arguments).fit(expected, make(seed=0, num_workers=0))
    assert len(ours.seen) > 2
    for pair in zip(ours.seen, expected.seen, strict=True):
        assert_same(*pair)


def waits_of_each_batch(gpu, module):
    """Return the waits for each batch of a pass, and all of them. A `Batch` must arrive on the device by itself."""
    loader = module.loader("train", device=gpu.device)
    with gpu.counting() as waits:
        batches = [contents(own if isinstance(own, ldk.Batch) else moved(own, gpu.device)) for own in loader]
    assert all(tensor.is_cuda != stays for batch in batches for tensor, stays in batch.values())
    loader.close()
    return len(waits) / len(batches), waits


def trains_without_waiting(name, gpu, folder):
    assert_trains_alike(gpu, functools.partial(MODULES[name], folder))
    count, waits = waits_of_each_batch(gpu, MODULES[name](folder))
    assert count == 0, waits


def v2_waits_a_handful_of_times(name, gpu, folder):
    make = functools.partial(MODULES[name], folder, batch_transforms=moving(), num_workers=0)
    assert_trains_alike(gpu, make)
    count, waits = waits_of_each_batch(gpu, make(global_batch_size=COUNT, val=None))
    assert count <= (1 if name == "detection" else A_HANDFUL), waits


def to_transformers_waits_a_handful_of_times(gpu, folder):
    (batch,) = instances(folder, global_batch_size=COUNT, val=None, num_workers=0).loader("train", device=gpu.device)
    with gpu.counting() as waits:
        batch.to_transformers()
    assert 0 < len(waits) <= A_HANDFUL, waits


def only_model_inputs_are_cast(gpu, folder):
    assert_trains_alike(gpu, functools.partial(instances, folder), precision="bf16-true")


def a_tensor_that_is_added_moves_too(gpu, folder):
    class Adding(Keeper):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch.targets[0]["weights"] = torch.ones(2)
            return batch.replace(weights=torch.ones(3))

    assert_trains_alike(gpu, functools.partial(MODULES["detection"], folder), Adding)


def a_dataset_of_cuda_tensors_gets_no_workers(gpu, folder):
    class Computing(Numbered):
        def __getitem__(self, index):
            return (rows[index] + 0).cpu(), index

    rows, labels = torch.rand(COUNT, 3).to(gpu.device), (torch.arange(COUNT) % 2).to(gpu.device)
    for dataset in (TensorDataset(rows, labels), list(zip(rows, labels, strict=True)), Computing()):
        for workers in ("auto", 1):
            model = Keeper()
            module = ldk.DatasetDataModule(dataset, val=None, shuffle=False, batch_size=COUNT, num_workers=workers)
            gpu.trainer(max_epochs=1).fit(model, module)
            assert torch.equal(model.seen[0]["batch.0"][0], rows)
    assert len(ldk.DatasetDataModule(TensorDataset(rows, labels), stratify=True).indices("val"))
    assert ldk.DatasetDataModule(Numbered(), num_workers=1).train_dataloader().worker_count() == 1


def a_busy_device_reads_no_later_batch(gpu, folder):
    """The race test. The CPU runs many steps ahead and frees each batch at once, so all memory is used again."""
    images = functools.partial(instances, folder, image_size=256, global_batch_size=2, val=None, seed=0)
    samples = functools.partial(ldk.DatasetDataModule, Numbered(48, 1 << 18), batch_size=4, val=None, seed=0)

    def sums(loader, device, keep_busy):
        found = []
        for _ in range(3):
            for batch in loader:
                keep_busy()
                batch = moved(batch, device)
                tensors = [tensor for tensor, stays in contents(batch).values() if not stays]
                found.append(torch.stack([tensor.sum(dtype=torch.float64) for tensor in tensors]))
        loader.close()
        return torch.cat(found).cpu()

    for make in (images, samples):
        ours = sums(make(num_workers=2).loader("train", device=gpu.device), gpu.device, gpu.keep_busy)
        expected = sums(make(num_workers=0).loader("train"), "cpu", lambda: None)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0.5)


def _class_numbers(batch):
    return (batch.images[:, 0] > 0.3001).long()


def _detections(batch):
    names = ("boxes", "labels", "masks", "keypoints", "rotated_boxes")
    return [
        {name: own[name] for name in names if name in own} | {"scores": own["area"] * 0 + 1} for own in batch.targets
    ]


def _windows(batch):
    corners = batch.images.new_tensor([[4, 4, 20, 20]])
    return [{"boxes": corners, "labels": batch.ids[:1] * 0 + 1, "scores": corners[:, 0] / 8} for _ in batch.names]


# The data to predict on, the step, and what to write.
PREDICTIONS = {
    "classification": ("images", lambda batch: batch.ids % 2, "out.csv"),
    "instances": ("coco.json", _windows, "out.json"),
    "detection tiles": ("images", _windows, "out.csv"),
    "binary masks": ("images", _class_numbers, "out"),
    "mask tiles": ("images", _class_numbers, "out"),
    "tabular": ("rows.csv", lambda batch: batch.ids % 2, "out.csv"),
    "text": ("rows.csv", lambda batch: batch.tokens[:, 0], "out.csv"),
    "time series": (None, lambda batch: batch.past[:, :2, 0], "out.csv"),
}


def writes_the_same_predictions(name, gpu, folder):
    (data, step, target), written = PREDICTIONS[name], []
    arguments = {"predict": folder / data} if data else {"known": []}
    for trainer in (gpu.trainer, quiet_trainer):
        with tempfile.TemporaryDirectory() as out:
            writer = ldk.PredictionWriter(Path(out, target))
            trainer(callbacks=[writer]).predict(Keeper(step), MODULES[name](folder, num_workers=0, **arguments))
            written.append({path.name: path.read_bytes() for path in Path(out).rglob("*.*")})
    assert written[0] and written[0] == written[1]


def maps_back_and_converts_alike(gpu, folder):
    def results(device):
        objects, masks, scenes = (
            next(iter(MODULES[name](folder, num_workers=0, **own).loader("val", device=device)))
            for name, own in (("instances", {}), ("binary masks", {}), ("fields", {"image_size": 48}))
        )
        depths = [{"depth": own} for own in scenes.targets["depth"]]
        found = [objects.to_original(objects.targets), masks.to_original(masks.images), scenes.to_original(depths)]
        return contents([*found, objects.to_transformers()]), objects.to_coco(_detections(objects))

    (ours, coco), (expected, expected_coco) = results(gpu.device), results("cpu")
    for place in [place for place in ours if place.startswith("batch.0.") and place.endswith(".masks")]:
        mask, other = ours.pop(place)[0], expected.pop(place)[0]  # a pixel whose score is a half may round either way
        assert mask.is_cuda and (mask.cpu() != other).sum() <= 0.1 * other.sum()
    assert_same(ours, expected)
    assert coco and coco == expected_coco


def _each(check, names):
    return {f"{check.__name__}[{name}]": functools.partial(check, name) for name in names}


CHECKS = {
    **_each(trains_without_waiting, MODULES),
    **_each(v2_waits_a_handful_of_times, WITH_V2),
    **_each(writes_the_same_predictions, PREDICTIONS),
    **{
        check.__name__: check
        for check in (
            to_transformers_waits_a_handful_of_times,
            only_model_inputs_are_cast,
            a_tensor_that_is_added_moves_too,
            a_dataset_of_cuda_tensors_gets_no_workers,
            a_busy_device_reads_no_later_batch,
            maps_back_and_converts_alike,
        )
    },
}
