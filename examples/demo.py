"""Train the example detector on generated pictures, and draw a batch with its boxes."""

from pathlib import Path

import lightning.pytorch as pl

from examples.detection import Detector
from lightning_data_kit import Augment, DetectionDataModule, toy


class Report(pl.Callback):
    def on_train_epoch_end(self, trainer, model):
        loss, recall = (float(trainer.callback_metrics[name]) for name in ("loss", "recall"))
        print(f"epoch {trainer.current_epoch + 1:2}   loss {loss:.3f}   held-out objects found {recall:4.0%}")


def main(folder=Path("out"), pictures=500, epochs=12):
    pl.seed_everything(0, verbose=False)
    data = DetectionDataModule(
        toy.shapes(folder / "shapes", pictures),
        image_size=96,
        batch_size=8,
        train_transforms=Augment(hflip=0.5, scale=(0.8, 1.2), translate=0.1, brightness=0.2, hue=0.5),
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(max_epochs=epochs, devices=1, callbacks=[Report()], **quiet)
    trainer.fit(Detector(data.num_classes), datamodule=data)
    data.preview(path=folder / "batch.png")
    print(f"A training batch with its boxes is in {folder / 'batch.png'}")
    return trainer.callback_metrics


if __name__ == "__main__":
    main()
