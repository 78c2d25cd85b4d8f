"""Train in a Slurm job that saves a checkpoint and requeues itself before its time runs out.

sbatch examples/clusters/slurm.sbatch FOLDER
"""

import os

import lightning.pytorch as pl

from examples.clusters.task import Classifier, make_data, parse_arguments


def main():
    arguments = parse_arguments(__doc__)
    trainer = pl.Trainer(
        strategy="ddp",
        devices=int(os.environ["SLURM_NTASKS_PER_NODE"]),
        num_nodes=int(os.environ["SLURM_NNODES"]),
        max_epochs=arguments.epochs,
        default_root_dir=arguments.folder,  # Lightning saves hpc_ckpt_N.ckpt here, and resumes from the highest N
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(arguments.epochs, arguments.pause), datamodule=make_data())


if __name__ == "__main__":
    main()
