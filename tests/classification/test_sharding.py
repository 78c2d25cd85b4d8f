"""`ldk shard --task` keeps class names, labels, columns and splits."""

import pandas as pd
import pytest

from lightning_data_kit import DataError
from lightning_data_kit.cli import main
from tests.classification.pictures import class_folders, module, write


def shard(*arguments):
    return main(["shard", *map(str, arguments), "--samples-per-shard", "7"])


def held_out(dm):
    pairs = (pair for batch in dm.val_dataloader() for pair in zip(batch.names, batch.labels.tolist(), strict=True))
    return {name.removesuffix(".png"): label for name, label in pairs}


@pytest.mark.parametrize("options", [(), ("--max-side", 8)])
def test_class_folders_keep_their_classes_and_split(tmp_path, options):
    class_folders(tmp_path / "photos", names=["10", "2", "cat"])
    assert shard(tmp_path / "photos", tmp_path / "out", "--task", "classification", *options) == 0
    before, after = module(tmp_path / "photos", stratify=True), module(tmp_path / "out", stratify=True)
    assert after.classes == ["10", "2", "cat"]
    assert held_out(after) == held_out(before)


def test_a_split_has_the_numbers_of_training(tmp_path, capsys):
    class_folders(tmp_path / "photos/train", names=["a", "b", "c"])
    class_folders(tmp_path / "photos/val", names=["c"], first=100)
    for split in ("train", "val"):
        assert shard(tmp_path / "photos", tmp_path / split, "--task", "classification", "--split", split) == 0
    assert list(held_out(module(tmp_path / "train", val=tmp_path / "val")).values()) == [2] * 10
    assert shard(tmp_path / "photos", tmp_path / "test", "--task", "classification", "--split", "test") == 1
    assert shard(tmp_path / "photos", tmp_path / "boxes") == 1
    assert "give --task" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "target"), [("multilabel", ["wet", "dark"]), ("regression", ["age"]), ("regression", ["age", "wet"])]
)
def test_a_table_keeps_its_targets_and_groups(tmp_path, task, target):
    rows = [{"image": f"{n}.png", "wet": n % 2, "dark": n % 3 // 2, "age": n / 3, "site": n // 3} for n in range(30)]
    for number, row in enumerate(rows):
        write(tmp_path / row["image"], 0, number)
    pd.DataFrame(rows).to_csv(table := tmp_path / "labels.csv", index=False)
    assert shard(table, tmp_path / "out", "--task", task, "--target", *target) == 0
    before = module(table, target=target, task=task, group_by="site")
    assert held_out(module(tmp_path / "out", group_by="site")) == held_out(before)
    assert module(tmp_path / "out/shard-000000.tar").num_classes == len(target)
    with pytest.raises(DataError, match="Leave out target="):
        module(tmp_path / "out", target="site").setup("fit")


def test_ldk_takes_a_folder_of_images_for_class_folders(tmp_path, capsys):
    main(["check", "--data.data", str(class_folders(tmp_path / "photos"))])
    shard(tmp_path / "photos", tmp_path / "out", "--task", "classification")
    main(["check", "--data.data", str(tmp_path / "out")])
    assert capsys.readouterr().out.count("ImageClassificationDataModule: 24 train, 6 val") == 2
