import numpy as np
import pytest

import lightning_data_kit as ldk
from tests.helpers import quiet_trainer
from tests.inspection.test_groups import LEAKS, Model, classified, kinds, photos, picture, rows


def trained(module, path, **limit):
    trainer = quiet_trainer(limit_val_batches=0, **limit)
    trainer.fit(Model(), datamodule=module)
    trainer.save_checkpoint(path)
    return path


def resumed(module, path):
    trainer = quiet_trainer(limit_val_batches=0, max_epochs=2)
    trainer.fit(Model(), datamodule=module, ckpt_path=path)
    return trainer


@pytest.mark.parametrize("more", [{}, {"group_by": "shop"}, {"test": 0.2}, {"folds": 3, "fold": 1}])
def test_a_leak_that_is_found_after_training_leaves_validation(tmp_path, more):
    table = rows()
    leaky = ldk.TabularDataModule(table, "sold", drop=["shop"], **more)
    checkpoint, report = trained(leaky, tmp_path / "first.ckpt", max_epochs=1), leaky.check()
    assert LEAKS & {finding.kind for finding in report.findings}
    fixed = ldk.TabularDataModule(table, "sold", drop=["shop"], **more | {"group_by": report.groups()})
    resumed(fixed, checkpoint).save_checkpoint(tmp_path / "second.ckpt")
    assert set() < set(fixed.indices("val")) < set(leaky.indices("val"))
    assert not LEAKS & kinds(fixed)
    if "group_by" in more:
        assert not set(table.shop[fixed.indices("train")]) & set(table.shop[fixed.indices("val")])

    without_groups = ldk.TabularDataModule(table, "sold", drop=["shop"], **more)
    resumed(without_groups, tmp_path / "second.ckpt")
    assert set(without_groups.indices("val")) == set(fixed.indices("val"))


@pytest.mark.filterwarnings("ignore:The data has changed")
def test_training_goes_on_with_the_groups_of_grown_data(tmp_path):
    folder = photos(tmp_path / "photos", copied=range(4))
    first = classified(folder, group_by=classified(folder).check().groups())
    checkpoint = trained(first, tmp_path / "first.ckpt", max_epochs=1)
    held_out = {name for batch in first.val_dataloader() for name in batch.names}
    copied = max(held_out, key=lambda name: int(name[2:].split("_")[0]))
    picture(int(copied[2:].split("_")[0])).resize((64, 64)).save(folder / copied[0] / "new.png")
    later = classified(folder, group_by=classified(folder).check().groups())
    resumed(later, checkpoint)
    assert {name for batch in later.val_dataloader() for name in batch.names} == held_out - {copied}


def test_an_epoch_is_not_finished_on_other_samples(tmp_path):
    leaky = ldk.TabularDataModule(rows(), "sold", batch_size=16)
    checkpoint = trained(leaky, tmp_path / "first.ckpt", max_steps=2)
    with pytest.raises(ldk.ResumeError, match="next_epoch"):
        resumed(ldk.TabularDataModule(rows(), "sold", batch_size=16, group_by=leaky.check().groups()), checkpoint)


@pytest.mark.filterwarnings("ignore:group_by cannot move")
def test_marked_samples_stay(tmp_path):
    table = rows().assign(part=lambda it: np.where(it.index < 20, "val", "train"))
    leaky = ldk.TabularDataModule(table, "sold", split_column="part")
    later = ldk.TabularDataModule(table, "sold", split_column="part", group_by=leaky.check().groups())
    resumed(later, trained(leaky, tmp_path / "first.ckpt", max_epochs=1))
    assert later.indices("val").tolist() == list(range(20))
