"""What a Trainer on several ranks needs because its batches are not padded."""

import lightning.pytorch as pl

from lightning_data_kit.engine.ranks.metrics import even_out


class UnevenRanks(pl.Callback):
    """Keeps a model's collectives exact. The DataModule adds it, so users never do."""

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.world_size > 1:
            even_out(pl_module)

    on_test_epoch_end = on_validation_epoch_end
