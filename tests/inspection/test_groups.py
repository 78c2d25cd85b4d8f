import json
import shutil
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import lightning_data_kit as ldk
from lightning_data_kit import cli
from lightning_data_kit.inspection import copies
from lightning_data_kit.order.splits import components, join_groups

LEAKS = {"leak", "near_leak"}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, _):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def kinds(module):
    return {finding.kind for finding in module.check().findings}


def picture(seed):
    cells = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return PIL.Image.fromarray(cells).resize((48, 48), PIL.Image.Resampling.NEAREST)


def photos(folder, seeds=range(20), copied=range(12)):
    """Write two classes. Some pictures have an exact copy, and a resized one."""
    for seed in seeds:
        (own := folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        picture(seed).save(own / f"{seed}_first.png")
        if seed in copied:
            picture(seed).save(own / f"{seed}_same.png")
            picture(seed).resize((72, 72)).save(own / f"{seed}_near.jpg", quality=95)
    return folder


def classified(data, **arguments):
    return ldk.ImageClassificationDataModule(data, image_size=32, num_workers=0, **arguments)


def rows(count=300, copied=60):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(count, 5)).round(5), columns=list("abcde"))
    table = table.assign(sold=rng.integers(0, 2, count), shop=[f"s{n // 3}" for n in range(count)])
    near = table[copied // 2 : copied].assign(shop=[f"other{n}" for n in range(copied // 2)])
    return pd.concat([table, table[: copied // 2], near], ignore_index=True)


def is_whole(module, groups):
    groups = np.asarray(groups)
    return not set(groups[module.indices("train")]) & set(groups[module.indices("val")])


def test_chains_of_pairs_are_joined():
    for seed in range(20):
        pairs = np.random.default_rng(seed).integers(0, 60, (45, 2))
        expected = np.arange(60)
        for first, second in pairs:
            expected[np.isin(expected, expected[[first, second]])] = expected[[first, second]].min()
        assert components(60, *pairs.T).tolist() == expected.tolist()


def test_a_long_chain_of_groups_takes_its_greatest_key():
    ids = np.arange(200_000, dtype=np.uint64)
    first, second = ids // 2, np.where(ids < 199_998, (ids + 1) // 2, ids)
    assert join_groups(first, second).tolist() == [99_998] * 199_998 + [99_999] * 2


def test_many_alike_sketches_make_one_group_of_few_pairs():
    pairs = copies.close_pairs(np.zeros((70_000, 1, 2), np.uint32), 10)
    assert len(pairs) <= 140_000 and not components(70_000, *pairs.T).any()


@pytest.mark.parametrize("arguments", [{}, {"stratify": True, "test": 0.2}, {"folds": 3, "fold": 2}, {"split_seed": 5}])
def test_one_line_ends_the_leaks_of_images(tmp_path, arguments):
    report = classified(photos(tmp_path)).check()
    assert LEAKS & {finding.kind for finding in report.findings} and "report.groups()" in report.findings[0].advice
    assert repr(report.groups()) == "Groups(36 samples in 12 groups)"
    again = classified(tmp_path, group_by=report.groups(), **arguments).check()
    assert {finding.kind for finding in again.findings} - {"missing_class"} == {"duplicate", "near_duplicate"}
    assert repr(again.groups()) == repr(report.groups())


def test_files_may_be_renamed_and_added(tmp_path):
    groups = classified(photos(tmp_path)).check().groups()
    for number, path in enumerate(sorted(tmp_path.glob("*/*"))):
        path.rename(path.with_stem(f"{number * 7 % 44}"))
    assert not kinds(classified(tmp_path, group_by=groups)) & LEAKS
    with pytest.warns(UserWarning, match="36 of its 50 samples"):
        assert not kinds(classified(photos(tmp_path, range(20, 26)), group_by=groups)) & LEAKS


def test_boxes_and_masks(shapes, tmp_path):
    table = pd.read_csv(shapes / "boxes.csv")
    again = table[table.filename < "00030"]
    for name in again.filename.unique():
        shutil.copy(shapes / "images" / name, shapes / "images" / f"copy{name}")
    pd.concat([table, again.assign(filename="copy" + again.filename)]).to_csv(shapes / "boxes.csv", index=False)
    members = [[(f"{n}.png", picture(n % 20)), (f"{n}.png", PIL.Image.new("L", (48, 48), 1))] for n in range(40)]
    for number, folder in enumerate(["images", "masks"]):
        (tmp_path / folder).mkdir()
        for name, image in (own[number] for own in members):
            image.save(tmp_path / folder / name)
    for module in (
        ldk.DetectionDataModule(shapes / "boxes.csv", shapes / "images", num_workers=0),
        ldk.SegmentationDataModule(None, tmp_path / "images", tmp_path / "masks", num_workers=0),
        ldk.SegmentationDataModule(None, tmp_path / "images", tmp_path / "masks", tiles=ldk.Tiles(24), num_workers=0),
    ):
        report = module.check()
        assert not report.ok
        module.group_by = report.groups()
        assert not kinds(module) & LEAKS


def test_rows_keep_their_own_groups_in_any_order():
    table = rows()
    first = ldk.TabularDataModule(table, "sold", group_by="shop")
    groups = first.check().groups()
    assert not is_whole(first, table.a)
    shuffled = table.sample(frac=1, random_state=1).reset_index(drop=True)
    module = ldk.TabularDataModule(shuffled, "sold", group_by=groups, stratify=True)
    assert is_whole(module, shuffled.a) and is_whole(module, shuffled.shop) and not kinds(module) & LEAKS
    module.setup("fit")
    assert module.encoder.feature_names == list("abcde") and not module.encoder.categories
    with pytest.raises(ldk.DataError, match="again with group_by='shop'"):
        ldk.TabularDataModule(table.assign(a=table.a + 1), "sold", group_by=groups).indices()


def test_rows_in_time():
    table = rows().drop(columns="shop").assign(day=range(360))
    groups = ldk.TabularDataModule(table, "sold", order_by="day").check().groups()
    assert is_whole(ldk.TabularDataModule(table, "sold", order_by="day", group_by=groups), table.a)


def test_texts():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(0, 3000, 30)) for _ in range(100)]
    texts += [text.upper() for text in texts[:20]] + [text + " too" for text in texts[10:40]]
    table = pd.DataFrame({"text": texts, "label": [len(text.removesuffix(" too")) % 2 for text in texts]})
    module = ldk.TextDataModule(table, text="text", target="label")
    assert kinds(module) >= {*LEAKS, "duplicate", "near_duplicate"}
    module.group_by = module.check().groups()
    assert is_whole(module, [text.lower()[:40] for text in texts]) and not kinds(module) & LEAKS


def test_a_dataset_without_names_may_grow_but_not_move():
    samples = [(float(n % 40), 0) for n in range(60)]
    groups = ldk.DatasetDataModule(samples).check().groups()
    assert not kinds(ldk.DatasetDataModule(samples, group_by=groups)) & LEAKS
    with pytest.warns(UserWarning, match="40 of its 61"):
        assert not kinds(ldk.DatasetDataModule([*samples, (99.0, 0)], group_by=groups)) & LEAKS
    for moved in (samples[::-1], [(99.0, 0), *samples]):
        with pytest.raises(ldk.DataError, match="reordered"):
            ldk.DatasetDataModule(moved, group_by=groups).indices()


def test_copies_in_two_parts_are_trained_on(tmp_path):
    parts = [
        ldk.Part(photos(tmp_path / "one", range(20), range(4))),
        ldk.Part(photos(tmp_path / "two", range(10, 30), range(26, 30))),
        ldk.Part(photos(tmp_path / "three", range(30, 40))),
    ]
    report = classified(parts, val=0.4).check()
    assert not report.ok
    assert not kinds(classified(parts[::-1], val=0.4, group_by=report.groups())) & LEAKS


def test_the_advice_says_what_group_by_cannot_move(tmp_path):
    report = classified(photos(tmp_path / "one"), val=photos(tmp_path / "two", range(18, 24))).check()
    assert "val is separate data" in report.findings[0].advice and "groups()" not in report.findings[0].advice
    samples = [(float(n % 40), 0) for n in range(60)]
    report = ldk.DatasetDataModule(samples, val=[0, 1]).check()
    assert "val is a list of ids" in report.findings[0].advice
    with pytest.warns(UserWarning, match="still have a copy"):
        ldk.DatasetDataModule(samples, val=[0, 1], group_by=report.groups()).indices()


def test_running_text_is_told_to_drop_its_repeats(found):
    words = np.random.default_rng(0).integers(2000, size=(40, 300))
    table = pd.DataFrame({"text": [" ".join(f"w{word}" for word in row) for row in [*words, *words[:4]]]})
    report = ldk.LanguageModelDataModule(table, 128).check()
    with pytest.raises(ldk.DataError, match=r"table\.drop_duplicates\('text'\)"):
        report.groups()
    assert "drop_duplicates" in report.findings[0].advice
    assert not found(ldk.LanguageModelDataModule(table.drop_duplicates("text"), 128))


def test_a_function_is_kept_but_a_lambda_is_not_saved(tmp_path):
    samples = [(float(n % 50), 0) for n in range(60)]
    groups = ldk.DatasetDataModule(samples, group_by=lambda index: index // 2).check().groups()
    module = ldk.DatasetDataModule(samples, group_by=groups)
    assert is_whole(module, np.arange(60) % 50 // 2)
    with pytest.raises(ldk.DataError, match="cannot hold the function"):
        groups.save(tmp_path / "groups.json")


QUIET = {"max_steps": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.mark.parametrize("form", ["object", "file", "cli"])
def test_the_checkpoint_holds_the_groups(tmp_path, form):
    (table := rows()).to_csv(path := str(tmp_path / "rows.csv"), index=False)
    data = {"class_path": "lightning_data_kit.TabularDataModule", "init_args": {"data": path, "target": "sold"}}
    data["init_args"]["group_by"], config, file = "shop", tmp_path / "train.yaml", tmp_path / "groups.json"
    config.write_text(json.dumps({"data": data}))
    cli.main(["check", str(config), "--groups", str(file)])
    data["init_args"]["group_by"] = str(file)
    config.write_text(json.dumps({"data": data}))
    assert cli.main(["check", str(config), "--groups", str(file)]) == 0
    if form == "cli":
        program = LightningCLI(
            Model, args=["--config", str(config)], run=False, trainer_defaults=QUIET, save_config_callback=None
        )
        model, module, trainer = program.model, program.datamodule, program.trainer
    else:
        groups = file if form == "file" else ldk.TabularDataModule(path, "sold", group_by="shop").check().groups()
        model, module, trainer = Model(), ldk.TabularDataModule(path, "sold", group_by=groups), pl.Trainer(**QUIET)
    trainer.fit(model, module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert is_whole(module, table.a) and is_whole(module, table.shop)
    torch.load(tmp_path / "last.ckpt", weights_only=True)
    if form != "cli":  # whose checkpoints hold the YAML as it was written
        file.unlink()
    table[::-1].to_csv(path, index=False)
    loaded = ldk.TabularDataModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert set(len(table) - 1 - loaded.indices("val")) == set(module.indices("val"))


def test_a_file_that_holds_no_groups(tmp_path):
    (tmp_path / "other.json").write_text('{"images": []}')
    (tmp_path / "cut.json").write_text('{"format": 1, "sources": [{"members": "AAA"}]}')
    (tmp_path / "later.json").write_text('{"format": 2, "chains": []}')
    with pytest.raises(ldk.DataError, match=r"format 2\. Upgrade"):
        ldk.DataModule(range(9), group_by=tmp_path / "later.json")
    for name in ("gone.json", "other.json", "cut.json"):
        with pytest.raises(ldk.DataError, match="ldk check --groups"):
            ldk.DataModule(range(9), group_by=str(tmp_path / name))
    assert ldk.DataModule(range(9), group_by=r"(\d+)\.json").group_by == r"(\d+)\.json"


def test_a_file_of_format_1():
    table, groups = rows(30, 6), Path(__file__).with_name("groups_format_1.json")
    for seed in range(5):
        module = ldk.TabularDataModule(table, "sold", val=0.5, group_by=groups, split_seed=seed)
        assert is_whole(module, table.a) and is_whole(module, table.shop)


def test_images_that_have_since_been_packed_into_shards(tmp_path):
    groups = classified(photos(tmp_path / "photos")).check().groups()
    cli.main(["shard", str(tmp_path / "photos"), str(tmp_path / "shards"), "--task", "classification"])
    assert kinds(classified(tmp_path / "shards")) & LEAKS
    for module in classified(tmp_path / "shards", group_by=groups, folds=2).each_fold():
        assert not kinds(module) & LEAKS


class Recordings(list):
    @property
    def names(self):
        return [f"{number}.wav" for number in range(len(self))]


def test_parts_whose_samples_have_the_same_names():
    one, two = Recordings((float(n % 20), 0) for n in range(40)), Recordings((100.0 + n // 2, 0) for n in range(40))
    parts = [ldk.Part(one), ldk.Part(two)]
    groups = ldk.DatasetDataModule(parts).check().groups()
    for seed in range(3):
        assert not kinds(ldk.DatasetDataModule(parts, group_by=groups, split_seed=seed)) & LEAKS


def test_an_edit_that_makes_a_new_copy_asks_for_a_new_check():
    table = rows().drop(columns="shop")
    groups = ldk.TabularDataModule(table, "sold").check().groups()
    table.iloc[200] = table.iloc[100]
    with pytest.warns(UserWarning, match="check the data again"):
        ldk.TabularDataModule(table, "sold", group_by=groups).indices()


def test_groups_that_share_their_features_are_no_error():
    weather = rows(copied=0)
    shops = pd.concat([weather.assign(shop=name) for name in "vwxyz"], ignore_index=True)
    assert ldk.TabularDataModule(shops, "sold", group_by="shop").check().ok


def test_the_far_end_of_a_video_is_no_copy_of_its_start(found):
    cells = np.random.default_rng(0).integers(0, 256, (8, 24, 3), np.uint8)
    view = np.asarray(PIL.Image.fromarray(cells).resize((384, 128), PIL.Image.Resampling.BICUBIC))
    frames = [(view[:, n : n + 128].copy(), int(n % 40 >= 25)) for n in range(80)]
    findings = found(ldk.DatasetDataModule(frames[:40], val=frames[40:], num_workers=0))
    assert findings["near_duplicate"].count == 39
    assert 0 in findings["near_leak"].ids and max(findings["near_leak"].ids) < 20
    assert "conflicting_labels" not in findings
