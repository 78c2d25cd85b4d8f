"""Train with Ray Train, which starts every worker again from the latest checkpoint when one dies.

pip install "ray[train]"
python -m examples.clusters.ray_train FOLDER
"""

import tempfile
from pathlib import Path

import lightning.pytorch as pl
import ray.train
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer

from examples.clusters.task import CHECKPOINT_STEPS, Classifier, make_data, parse_arguments


class ReportCheckpoints(pl.Callback):
    """Hands Ray a checkpoint every few steps. Its own RayTrainReportCallback does so only after an epoch."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % CHECKPOINT_STEPS == 0:
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_checkpoint(Path(folder, "checkpoint.ckpt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder) if trainer.is_global_zero else None
                ray.train.report({"step": trainer.global_step}, checkpoint=checkpoint)


def train(config):
    trainer = pl.Trainer(
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        max_epochs=config["epochs"],
        callbacks=[ReportCheckpoints()],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer, model, data = prepare_trainer(trainer), Classifier(config["epochs"], config["pause"]), make_data()
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.fit(model, datamodule=data, ckpt_path=Path(folder, "checkpoint.ckpt"))
    else:
        trainer.fit(model, datamodule=data)


def main():
    arguments = parse_arguments(__doc__)
    TorchTrainer(
        train,
        train_loop_config=vars(arguments),
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available()),
        run_config=ray.train.RunConfig(
            name="points",
            storage_path=str(Path(arguments.folder).resolve()),
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    main()
