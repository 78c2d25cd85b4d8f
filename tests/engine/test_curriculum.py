"""Arguments that a callback sets between epochs hold after a resume in mid-epoch."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

from lightning_data_kit import DataModule, DetectionDataModule, Part
from tests.helpers import quiet_trainer
from tests.parts import data

pytestmark = pytest.mark.slow


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.ids.tolist(), batch.images.shape, float(batch.images.sum())))
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Curriculum(pl.Callback):
    def __init__(self, hook, name, value_in):
        self.hook, self.name, self.value_in = hook, name, value_in

    def on_train_epoch_start(self, trainer, model):
        if self.hook == "start" and trainer.current_epoch:
            setattr(trainer.datamodule, self.name, self.value_in(trainer.current_epoch))

    def on_train_epoch_end(self, trainer, model):
        if self.hook == "end":
            setattr(trainer.datamodule, self.name, self.value_in(trainer.current_epoch + 1))


@pytest.mark.parametrize(
    ("hook", "name"),
    [
        *((hook, name) for hook in ("start", "end") for name in ("image_size", "sampler", "data")),
        ("end", "batch_size"),
        ("end", "global_batch_size"),
    ],
)
def test_a_resumed_run_has_the_batches_of_an_unbroken_one(tmp_path, hook, name):
    first, second = data.csv_boxes(tmp_path / "a", 10), data.coco(tmp_path / "b", 10)

    def parts(epoch):
        weights = (1, 1 + 2 * epoch) if name == "data" else (None, None)
        return [Part(*first, weights[0]), Part(*second, weights[1])]

    value_in = {
        "image_size": lambda epoch: 16 + 8 * epoch,
        "sampler": lambda epoch: np.arange(20.0) ** epoch,
        "data": parts,
    }.get(name, lambda epoch: 4 - epoch)

    def fit(resumed, *callbacks):
        model, dm = Model(), DetectionDataModule(parts(0), image_size=16, batch_size=4, num_workers=0)
        callbacks = [Curriculum(hook, name, value_in), *callbacks]
        reloads = int("batch_size" in name)
        trainer = quiet_trainer(max_epochs=3, callbacks=callbacks, reload_dataloaders_every_n_epochs=reloads)
        trainer.fit(model, datamodule=dm, ckpt_path=resumed)
        return model.seen

    class Saves(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt")

    whole = fit(None, Saves())
    for step in (4, 6, len(whole) - 2):
        assert fit(tmp_path / f"{step}.ckpt") == whole[step:]


def trained_with(**changes):
    dm = DataModule(range(40), batch_size=4, num_workers=0)
    list(dm.train_dataloader())
    for name, value in changes.items():
        setattr(dm, name, value)
    return dm.state_dict()


@pytest.mark.parametrize(("given", "expected"), [(4, 8), (2, 2)])
def test_a_new_value_in_the_constructor_wins(given, expected):
    (dm := DataModule(range(40), batch_size=given)).load_state_dict(trained_with(batch_size=8))
    assert dm.batch_size == expected


def test_what_a_checkpoint_cannot_hold_is_named():
    with pytest.warns(UserWarning, match="train_transforms was set during"):
        DataModule(range(40), batch_size=4).load_state_dict(trained_with(train_transforms=abs))
