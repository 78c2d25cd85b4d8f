"""What a Preprocessor reads, what it asks for, and what it keeps out of the process."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import lightning_data_kit as ldk
from tests.helpers import quiet_trainer
from tests.kinds import Watcher, make, write_data
from tests.serving.serving_tools import assert_same, checkpoint, served

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def inputs_of(kind, data):
    others = {"tabular": [{"size": 0.5}], "text": ["word1 word2"], "language": ["word3"]}
    return others.get(kind) or [str(next(data.rglob("00001.jpg")))]


def trained(module, path):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Watcher(), module)
    trainer.save_checkpoint(path)
    return path


def without_record(state):
    """Return a state as releases before the Preprocessor saved it."""
    kept = {name: value for name, value in state.items() if name != "preprocessing"}
    return kept | (
        {"members": {n: without_record(it) for n, it in state["members"].items()}} if "members" in state else {}
    )


def older(module, path):
    torch.save({"state": without_record(module.state_dict()), "datamodule_hyper_parameters": module.hparams}, path)
    return path


SERVE = """
import json, sys
from lightning_data_kit import Preprocessor
for member, inputs in json.loads(sys.argv[2]).items():
    print(float(next(iter(Preprocessor.from_checkpoint(sys.argv[1], member=member)(inputs))).sum()))
assert not [name for name in sys.modules if name.partition(".")[0] in ("lightning", "pytorch_lightning")]
"""


def test_members_are_served_without_lightning_or_the_training_data(tmp_path):
    data, kinds = (
        write_data(tmp_path / "data"),
        ("classification", "detection", "segmentation", "tabular", "text", "language"),
    )
    members = {kind: make(kind, data, num_workers=0) for kind in kinds}
    members["series"] = ldk.TimeSeriesDataModule(
        pd.DataFrame({"t": range(40), "y": range(40)}), "t", "y", history=2, horizon=1
    )
    path = trained(ldk.CombinedDataModule(members), tmp_path / "last.ckpt")
    (tmp_path / "new").mkdir()
    next(data.rglob("00001.jpg")).rename(tmp_path / "new/00001.jpg")
    inputs = {kind: inputs_of(kind, tmp_path / "new") for kind in kinds} | {
        "series": [{"t": n, "y": n} for n in (1, 2)]
    }
    expected = [float(ldk.Preprocessor.from_datamodule(members[name])(own)[0].sum()) for name, own in inputs.items()]
    data.rename(tmp_path / "gone")
    command = [sys.executable, "-c", SERVE, path, json.dumps(inputs)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
    assert list(map(float, printed.split())) == pytest.approx(expected)
    with pytest.raises(ldk.DataError, match=r"Pass member=, one of \['classification'"):
        ldk.Preprocessor.from_checkpoint(path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_weights_stay_in_the_file_and_pickled_code_is_not_run(data, tmp_path):
    others = [
        MakesFolder(str(tmp_path / "ran")),
        argparse.Namespace(a={1}),
        torch.nn.Linear(2, 2),
        pd.Series([1]),
        Path("a"),
    ]
    path = checkpoint(make("tabular", data), tmp_path / "a.ckpt", state_dict={"w": torch.zeros(1 << 22)}, others=others)
    ldk.Preprocessor.from_checkpoint(path)

    class Counted:
        """A file that counts the bytes that are read."""

        count = 0

        def __getattr__(self, name):
            return getattr(file, name)

        def read(self, *size):
            self.count += len(content := file.read(*size))
            return content

    with path.open("rb") as file:
        assert ldk.Preprocessor.from_checkpoint(counted := Counted()).classes == [0, 1]
    assert counted.count < 1 << 18
    assert not (tmp_path / "ran").exists()


def test_a_wrong_file_is_named(data, tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "weights.ckpt")
    served(make("tabular", data), tmp_path)
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "last.ckpt").read_bytes()[:500])
    checkpoint(make("dataset", data), tmp_path / "own.ckpt")
    messages = {"weights.ckpt": "save_weights_only", "saved.json": "Preprocessor.load", "cut.ckpt": "cut short"}
    for name, message in (messages | {"absent": "no checkpoint at", "own.ckpt": "your own code"}).items():
        with pytest.raises((ldk.DataError, ldk.ResumeError), match=message):
            ldk.Preprocessor.from_checkpoint(tmp_path / name)
    with pytest.raises(ldk.DataError, match="from_checkpoint"):
        ldk.Preprocessor.load(tmp_path / "last.ckpt")
    with pytest.raises(ldk.DataError, match="eval_transforms"):
        ldk.Preprocessor.load(tmp_path / "saved.json", eval_transform=None)
    (tmp_path / "later.json").write_text(
        (tmp_path / "saved.json").read_text().replace('"version": 1', '"version": 2', 1)
    )
    with pytest.raises(ldk.DataError, match="Upgrade"):
        ldk.Preprocessor.load(tmp_path / "later.json")


def with_square(table):
    return table.assign(square=table["size"] ** 2)


class Engineered(ldk.TabularDataModule):
    def read(self, data):
        return with_square(pd.read_csv(data))

    def collate(self, samples):
        return torch.stack([sample["numeric"] for sample in samples])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return -batch


def test_the_users_own_code_is_asked_for_by_name(data, tmp_path):
    module = Engineered(data / "rows.csv", "odd", drop=["words"], scale=None, eval_transforms=lambda row: row)
    path = checkpoint(module, tmp_path / "a.ckpt")
    with pytest.raises(ldk.ResumeError, match="collate, eval_transforms, on_after_batch_transfer, read"):
        ldk.Preprocessor.from_checkpoint(path)
    preprocessor = ldk.Preprocessor.from_datamodule(module, read=with_square)
    assert preprocessor(pd.DataFrame({"size": [3.0]})).tolist() == [[-3, -9]]
    preprocessor.save(tmp_path / "a.json")
    with pytest.raises(ldk.ResumeError, match="depended on read,"):
        ldk.Preprocessor.load(tmp_path / "a.json", collate=None, eval_transforms=None, on_after_batch_transfer=None)

    path = checkpoint(make("text", data, tokenizer=str.split), tmp_path / "b.ckpt")
    with pytest.raises(ldk.ResumeError, match="depended on tokenizer"):
        ldk.Preprocessor.from_checkpoint(path)
    with pytest.raises(ldk.ResumeError, match="another tokenizer"):
        ldk.Preprocessor.from_checkpoint(path, tokenizer="simple")


class Stretched(ldk.DetectionDataModule):
    def __init__(self, path):
        super().__init__(path, image_size=24, resize="stretch")

    def read(self, data):
        return super().read(data)


def test_what_a_subclass_sets_is_saved_and_else_asked_for(data, tmp_path):
    module, inputs = Stretched(data / "boxes.csv"), inputs_of("detection", data)
    assert served(module, tmp_path)(inputs).images.shape == (1, 3, 24, 24)
    with pytest.raises(ldk.ResumeError, match=r"image_size=None.*resize='letterbox'"):
        ldk.Preprocessor.from_checkpoint(older(module, tmp_path / "a.ckpt"))


@pytest.mark.parametrize("kind", ["classification", "detection", "segmentation", "tabular", "text", "language"])
def test_an_older_checkpoint_is_read_from_its_hyperparameters(kind, data, tmp_path):
    module, inputs = make(kind, data), inputs_of(kind, data)
    assert_same(
        ldk.Preprocessor.from_checkpoint(older(module, tmp_path / "a.ckpt"))(inputs), served(module, tmp_path)(inputs)
    )


def test_files_of_format_1_open():
    detector = ldk.Preprocessor.load(HERE / "detection-v1.json")
    images = detector([torch.full((3, 10, 20), 255, dtype=torch.uint8)]).images
    assert (images.shape, images[0, 0, 8, 8].item()) == ((1, 3, 16, 16), pytest.approx((1 - 0.485) / 0.229))
    assert len(detector.classes) == 4
    batch = ldk.Preprocessor.load(HERE / "table-v1.json")([{"x": 3, "plan": "b"}])
    assert (batch.numeric.tolist(), batch.categorical.tolist()) == ([[1.0]], [[2]])
    assert ldk.Preprocessor.load(HERE / "text-v1.json").classes == ["bad", "good"]


class Predictor(Watcher):
    def predict_step(self, batch):
        return batch.images.shape[-1]


@pytest.mark.parametrize("is_older", [False, True])
def test_a_fresh_datamodule_predicts_at_the_checkpoints_size_or_says_that_it_does_not(is_older, data, tmp_path):
    path = trained(make("detection", data, num_workers=0), tmp_path / "a.ckpt")
    if is_older:
        saved = torch.load(path)
        torch.save({name: without_record(it) if isinstance(it, dict) else it for name, it in saved.items()}, path)

    def sizes(**arguments):
        module = ldk.DetectionDataModule(
            data / "boxes.csv", predict=inputs_of("detection", data), num_workers=0, **arguments
        )
        return quiet_trainer().predict(Predictor(), module, ckpt_path=path)

    with pytest.warns(UserWarning, match="Using the checkpoint's image_size=16"):
        assert sizes() == [16]
    with pytest.warns(UserWarning, match="trained with image_size=16, but .* image_size=32"):
        assert sizes(image_size=32) == [32]


@pytest.mark.filterwarnings("ignore:.*checkpoint")
def test_a_size_that_is_given_stays_and_one_that_is_not_follows_each_checkpoint(data, tmp_path):
    paths = [
        trained(make("classification", data, image_size=size, num_workers=0), tmp_path / f"{size}.ckpt")
        for size in (16, 24)
    ]

    def built(**arguments):
        return ldk.ImageClassificationDataModule(predict=inputs_of("classification", data), num_workers=0, **arguments)

    def sizes(module):
        return [quiet_trainer().predict(Predictor(), module, ckpt_path=path)[0] for path in paths]

    assigned, left = built(), built()
    assigned.image_size = 224
    assert sizes(built(image_size=224)) == sizes(assigned) == [224, 224]
    assert sizes(left) == [16, 24] and left.hparams.image_size == 24
