"""Train under elastic torchrun, which starts every rank again when a node joins or leaves. On each node, run:

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
torchrun --nnodes 1:4 --nproc-per-node gpu --max-restarts 10 --rdzv-backend c10d --rdzv-endpoint HOST:29400 \\
    --rdzv-id points -m examples.clusters.elastic FOLDER
"""

import os

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from examples.clusters.task import CHECKPOINT_STEPS, Classifier, make_data, parse_arguments


def main():
    arguments = parse_arguments(__doc__)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = pl.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=arguments.epochs,
        default_root_dir=arguments.folder,
        callbacks=[ModelCheckpoint(arguments.folder, every_n_train_steps=CHECKPOINT_STEPS, save_last=True)],
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(arguments.epochs, arguments.pause), datamodule=make_data(), ckpt_path="last")


if __name__ == "__main__":
    main()
