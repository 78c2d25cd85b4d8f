"""Steps a second inside a real Trainer, against a tuned DataLoader, with ready-made batches as the limit.

python -m benchmarks.training --model python --devices 2     # a step that spends 30 ms in Python
python -m benchmarks.training --model resnet18 --devices 8   # on several GPUs; for one, see `make gpu`
"""

import argparse
import functools
import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchvision

from benchmarks import detection, detection_peers
from benchmarks.timing import report
from lightning_data_kit import DetectionDataModule
from lightning_data_kit.testing import run_ranks

LIMIT = "ready-made batches"


class Timed(pl.LightningModule):
    """Notes the rate of each epoch of training, and of each validation."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.rates = name, {"Training": [], "Validation": []}
        self.net = torchvision.models.resnet18() if name == "resnet18" else torch.nn.Linear(1, 1)

    def training_step(self, batch):
        busy_until = time.thread_time() + (0.03 if self.name == "python" and self.training else 0)
        while time.thread_time() < busy_until:
            pass
        self.images += len(batch[0])
        return self.net(batch[0] if self.name == "resnet18" else batch[0][:, :1, 0, 0]).square().mean()

    validation_step = training_step

    def start(self):
        self.images, self.started = 0, time.perf_counter()

    def stop(self, stage):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.rates[stage].append(self.images * self.trainer.world_size / (time.perf_counter() - self.started))

    def on_train_epoch_start(self):
        self.start()

    def on_validation_start(self):
        self.stop("Training")
        self.start()

    def on_validation_end(self):
        self.stop("Validation")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class Epochs:
    """Makes a function that yields an epoch look like a loader."""

    def __init__(self, epoch, length: int) -> None:
        self.epoch, self.length = epoch, length

    def __iter__(self):
        yield from self.epoch()

    def __len__(self) -> int:
        return self.length


def fit(contender: str, annotations: Path, options: argparse.Namespace) -> dict[str, float]:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(devices=options.devices, max_epochs=options.rounds + 1, num_sanity_val_steps=0, **quiet)
    model, work = Timed(options.model), detection.work_of(annotations, options)
    if contender.startswith("kit"):
        settings = {"image_size": work.size, "batch_size": work.batch_size, "num_workers": work.workers}
        settings |= {"cache": "later" in contender and "auto", "train_transforms": detection.AUGMENT}
        trainer.fit(model, datamodule=DetectionDataModule(annotations, val=annotations, **settings))
    else:
        work = work.share(int(os.environ["RANK"]), options.devices)
        steps = -(-len(work.paths) // work.batch_size)
        if contender == LIMIT:
            ready = [
                (torch.rand(work.batch_size, 3, work.size, work.size).to(trainer.strategy.root_device), [])
            ] * steps
            epochs = ready.__iter__, ready.__iter__
        else:
            device = trainer.strategy.root_device
            epochs = (detection_peers.with_albumentations(work, augment, device) for augment in (True, False))
        trainer.fit(model, *(Epochs(epoch, steps) for epoch in epochs))
    return {stage: statistics.median(rates[1:]) for stage, rates in model.rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", nargs="?", type=Path, help="real data; by default pictures are generated")
    parser.add_argument("--model", choices=["python", "resnet18"], default="python")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2, help="for each rank")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(namespace=argparse.Namespace(samples=1))
    with tempfile.TemporaryDirectory() as folder:
        annotations = options.annotations or detection.photos(Path(folder), 320, 540)
        rates = {
            name: run_ranks(functools.partial(fit, name, annotations, options), options.devices, timeout=3600)[0]
            for name in ("kit, no cache", "kit, later epochs", "DataLoader + albumentations", LIMIT)
        }
    for stage in ("Training", "Validation"):
        title = f"{stage}: {options.model} step, {options.devices} ranks with {options.workers} workers each"
        report(title, {name: own[stage] for name, own in rates.items()}, "images/s", limits=(LIMIT,))


if __name__ == "__main__":
    main()
