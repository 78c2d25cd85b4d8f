"""The contract inside real Trainers, in real processes."""

import functools
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_data_kit.engine.progress.packages import twin_for
from lightning_data_kit.testing.ranks import run_ranks
from lightning_data_kit.testing.seen import Make, Step, Steps, Unbatch, joined, pooled, require, see


class _Recording:
    """Notes every batch, logs a mean over the samples, and saves a checkpoint after its first step."""

    trainer: pl.Trainer
    global_step: int
    log: Any
    parameters: Any

    def __init__(self, unbatch: Unbatch, checkpoint: Path | None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps: Steps = defaultdict(list)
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
    make: Make, unbatch: Unbatch, expected: Steps, world_sizes: tuple[int, ...], trainer_class: type
) -> None:
    """Compare every stage on each number of ranks with one process, each run resuming the checkpoint of the last."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "first-step.ckpt")
        for number, world_size in enumerate(world_sizes):
            run = functools.partial(
                _all_stages, make, unbatch, list(expected), world_size, checkpoint, number == 0, trainer_class
            )
            steps, means = zip(*run_ranks(run, world_size), strict=True)
            got = {stage: joined([rank[stage] for rank in steps]) for stage in steps[0]}
            _compare(got, means[0], expected, f"in a Trainer with {world_size} ranks")


def _compare(got: Steps, means: dict[str, float], expected: Steps, where: str) -> None:
    require(got["train"] == expected["train"], f"Repeatable: the training steps differ {where}.")
    if "resumed" in got:
        require(got["resumed"] == expected["train"][1:], f"Resumable: the steps differ {where}.")
    if "val" in expected:
        require(pooled(got["val in fit"]) == pooled(expected["val"] * 2), f"Exact: val differs in fit {where}.")
    for split in expected.keys() - {"train"}:
        require(pooled(got[split]) == pooled(expected[split]), f"Exact: the {split} samples differ {where}.")
    for split, logged in means.items():
        mean = _mean(pooled(expected[split]))
        require(abs(logged - mean) < 1e-5, f"Exact: the {split} mean is {logged}, not {mean}, {where}.")


def _all_stages(
    make: Make, unbatch: Unbatch, splits: list[str], world_size: int, checkpoint: Path, first: bool, trainer_class: type
) -> tuple[Steps, dict[str, float]]:
    """Return a rank's steps and logged means. The first run has a worker, and the later ones begin with a resume."""
    model_class = type("RecordingModel", (_Recording, twin_for(trainer_class, pl.LightningModule)), {})
    model = model_class(unbatch, checkpoint)
    if not first:
        resumed = model_class(unbatch, None)
        _trainer(trainer_class, world_size, use_distributed_sampler=False).fit(
            resumed, datamodule=make(), ckpt_path=checkpoint
        )
        model.steps["resumed"] = resumed.steps["train"]
    module, means = make(num_workers=1 if first else 0), {}
    trainer = _trainer(trainer_class, world_size, use_distributed_sampler=first)
    trainer.fit(model, datamodule=module)
    for split, stage in (("val", trainer.validate), ("test", trainer.test)):
        if split in splits:
            means[split] = stage(model, datamodule=module, verbose=False)[0][split]
    if "predict" in splits:
        trainer.predict(model, datamodule=module)
    return model.steps, means


def _trainer(trainer_class: type, world_size: int, use_distributed_sampler: bool) -> Any:
    return trainer_class(
        accelerator="cpu",
        devices=world_size,
        strategy="ddp",
        max_epochs=2,
        num_sanity_val_steps=0,
        use_distributed_sampler=use_distributed_sampler,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _mean(step: Step) -> float:
    """Average a number from 0 to 1 that is particular to each sample."""
    return sum(int(sample.values, 16) % 1000 for sample in step) / 1000 / len(step)
