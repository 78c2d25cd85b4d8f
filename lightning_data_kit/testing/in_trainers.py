"""The contract inside real Trainers, in real processes."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_data_kit.engine.datamodule import DataModule
from lightning_data_kit.testing.ranks import run_ranks
from lightning_data_kit.testing.seen import Step, Unbatch, joined, pooled, require, see

Record = dict[str, Any]


class _Recorder(pl.LightningModule):
    """Notes every batch, logs a mean over the samples, and saves a checkpoint after its first step."""

    def __init__(self, unbatch: Unbatch, checkpoint: Path | None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps: dict[str, list[Step]] = defaultdict(list)
        self._unbatch, self._checkpoint = unbatch, checkpoint

    def _note(self, split: str, batch: Any) -> Step:
        self.steps[split].append(see(batch, self._unbatch))
        return self.steps[split][-1]

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.weight * _mean(self._note("train", batch))

    def on_train_batch_end(self, *_: Any) -> None:
        if self._checkpoint and self.global_step == 1:
            self.trainer.save_checkpoint(self._checkpoint)

    def validation_step(self, batch: Any) -> None:
        split = "val in fit" if self.trainer.state.fn == "fit" else "val"
        self.log("val", _mean(self._note(split, batch)), sync_dist=True)

    def test_step(self, batch: Any) -> None:
        step = self._note("test", batch)
        self.log("test", _mean(step), sync_dist=True, batch_size=len(step))

    def predict_step(self, batch: Any) -> None:
        self._note("predict", batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def check_in_trainers(
    make: Callable[..., DataModule], unbatch: Unbatch, expected: dict[str, list[Step]], world_sizes: tuple[int, ...]
) -> None:
    """Compare every stage on each number of ranks with one process, each run resuming the checkpoint of the last."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "first-step.ckpt")
        for number, world_size in enumerate(world_sizes):
            run = functools.partial(_all_stages, make, unbatch, list(expected), world_size, checkpoint, number)
            records = run_ranks(run, world_size)
            where = f"in a Trainer with {world_size} ranks"
            got = {key: joined([record["steps"][key] for record in records]) for key in records[0]["steps"]}
            require(got["train"] == expected["train"], f"Repeatable: the training steps differ {where}.")
            if number:
                require(got["resumed"] == expected["train"][1:], f"Resumable: the steps differ {where}.")
            if "val" in expected:
                require(pooled(got["val in fit"]) == pooled(expected["val"] * 2), f"Exact: val differs in fit {where}.")
            for split in expected.keys() - {"train"}:
                require(pooled(got[split]) == pooled(expected[split]), f"Exact: the {split} samples differ {where}.")
                if split != "predict":
                    logged, mean = records[0]["means"][split], _mean(pooled(expected[split]))
                    require(abs(logged - mean) < 1e-5, f"Exact: the {split} mean is {logged}, not {mean}, {where}.")


def _all_stages(
    make: Callable[..., DataModule], unbatch: Unbatch, splits: list[str], world_size: int, checkpoint: Path, number: int
) -> Record:
    def trainer() -> pl.Trainer:
        return pl.Trainer(
            accelerator="cpu",
            devices=world_size,
            strategy="ddp",
            max_epochs=2,
            num_sanity_val_steps=0,
            use_distributed_sampler=number % 2 == 0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    model, means = _Recorder(unbatch, checkpoint), {}
    if number:
        resumed = _Recorder(unbatch, None)
        trainer().fit(resumed, datamodule=make(num_workers=0), ckpt_path=checkpoint)
        model.steps["resumed"] = resumed.steps["train"]
    module, runner = make(num_workers=1 - number % 2), trainer()
    runner.fit(model, datamodule=module)
    for split, stage in (("val", runner.validate), ("test", runner.test)):
        if split in splits:
            means[split] = stage(model, datamodule=module, verbose=False)[0][split]
    if "predict" in splits:
        runner.predict(model, datamodule=module)
    return {"steps": dict(model.steps), "means": means}


def _mean(step: Step) -> float:
    """Average a number from 0 to 1 that is particular to each sample."""
    return sum(int(sample.values, 16) % 1000 for sample in step) / 1000 / len(step)
