"""What clients send, and what models and runtimes return."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import lightning_data_kit as ldk
from lightning_data_kit.engine.probabilities import Probabilities
from tests.serving.serving_tools import assert_same, checkpoint, served

PIXELS = np.random.default_rng(0).integers(0, 238, (20, 30, 3), np.uint8)
ROWS = pd.DataFrame({"age": np.arange(40) / 3, "sold": ["yes", "no"] * 20})
WRAPPERS = {
    "array": torch.Tensor.numpy,
    "onnx": lambda scores: [scores.numpy()],
    "transformers": lambda scores: SimpleNamespace(logits=scores),
    "dict": lambda scores: {"loss": torch.zeros(()), "logits": scores},
    "torchvision": lambda scores: {"out": scores, "aux": -scores},
}


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    return served(ldk.DetectionDataModule(ldk.toy.shapes(folder, 6), image_size=32, num_workers=0), folder)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    for kind, pixels in {"images": PIXELS, "masks": PIXELS[..., 0] % 3}.items():
        (folder / kind).mkdir()
        PIL.Image.fromarray(pixels).save(folder / kind / "one.png")
    module = ldk.SegmentationDataModule(images=folder / "images", masks=folder / "masks", val=None, image_size=16)
    return served(module, folder)


@pytest.fixture
def prompter(tmp_path):
    (path := tmp_path / "text.txt").write_text("one two three four\n" * 20)
    return served(ldk.LanguageModelDataModule(path, 4), tmp_path)


def test_a_file_may_be_a_buffer_that_was_just_written_or_an_array_of_bytes(detector):
    PIL.Image.fromarray(PIXELS).save(file := io.BytesIO(), "JPEG")
    content = np.frombuffer(file.getvalue(), np.uint8)
    for given in (file, file, content, torch.tensor(content)):
        assert_same(detector([given]), detector([file.getvalue()]))


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_base64_gets_a_short_refusal(detector, prefix):
    with pytest.raises(ldk.DataError, match="b64decode") as caught:
        detector([prefix + base64.b64encode(PIXELS.tobytes()).decode()])
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("image", [PIXELS / 255, PIXELS.astype(int), torch.rand(3, 20, 30), {"image": PIXELS / 1}])
def test_an_array_of_another_type_is_not_advised_a_range_that_training_lacked(detector, image):
    with pytest.raises(ldk.DataError, match=r"Input 1 .* Pass uint8"):
        detector([PIXELS, image])


def test_a_tensor_with_its_channels_last_is_refused_by_its_own_shape(detector):
    with pytest.raises(ldk.DataError, match=r"not shape \(200, 300, 3\)"):
        detector([torch.zeros(200, 300, 3, dtype=torch.uint8)])


def test_detections_in_another_form_are_named(detector):
    found, batch = {"boxes": torch.ones(1, 4), "labels": torch.tensor([-1])}, detector([PIXELS] * 2)
    with pytest.raises(ldk.DataError, match="a dict for each image"):
        detector.decode(found, batch)
    with pytest.raises(ldk.DataError, match="only pad"):
        detector.decode([found] * 2, batch)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_scores_decode_alike_from_any_model_or_runtime(segmenter, prompter, wrapper):
    wrapped, batch = WRAPPERS[wrapper], segmenter([PIXELS])
    scores = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert segmenter.decode(wrapped(scores), batch)[0].equal(segmenter.decode(scores, batch)[0])
    assert prompter.decode(wrapped(scores[0, :, :, :5])) == prompter.decode(scores[0, :, :, :5])


def test_probabilities_come_from_the_output_of_transformers():
    columns = Probabilities("from_logits").of_classes(SimpleNamespace(logits=torch.zeros(1, 2)), [*"ab"], "label")
    assert columns["probability_b"].tolist() == [0.5]


def test_a_prompt_gives_the_arguments_of_generate(prompter):
    batch = prompter(["one two three"])
    given = batch.to_transformers(pad_to_multiple_of=8)
    assert given.keys() == {"input_ids", "attention_mask"}
    assert given["input_ids"].equal(batch.inputs)
    assert given["attention_mask"].tolist() == [[1, 1, 1]]


def test_a_tokenizer_is_not_offered_as_something_to_go_without(tmp_path):
    module = ldk.TextDataModule((["a b", "c d"] * 5, ["x", "y"] * 5), tokenizer=lambda text: text.split())
    with pytest.raises(ldk.ResumeError, match="depended on tokenizer") as caught:
        ldk.Preprocessor.from_checkpoint(checkpoint(module, tmp_path / "last.ckpt"))
    assert "go without" not in str(caught.value)


def test_rows_are_refused_without_advice_for_training(tmp_path):
    preprocessor = served(ldk.TabularDataModule(ROWS, "sold"), tmp_path)
    rows = [{"age": "old"}, {"age": 3}]
    with pytest.raises(ldk.DataError, match=r"must hold numbers, but has:\n  row 0: 'old'$"):
        preprocessor(rows)
    for body in (json.dumps(rows), json.dumps(rows[0], indent=1), json.dumps(rows).encode()):
        with pytest.raises(ldk.DataError, match=r"json\.loads"):
            preprocessor(body)


def test_scores_of_nan_are_not_the_first_class(tmp_path):
    with pytest.raises(ldk.DataError, match="NaN"):
        served(ldk.TabularDataModule(ROWS, "sold"), tmp_path).decode(torch.tensor([[0, 1], [torch.nan] * 2]))


def test_a_class_that_training_lacks_is_not_blamed_on_a_checkpoint(tmp_path):
    other = ldk.Part(ldk.toy.shapes(tmp_path / "b", 8, seed=1), label_map={"square": "box"})
    module = ldk.DetectionDataModule(ldk.toy.shapes(tmp_path / "a", 8), val_sets={"b": other}, num_workers=0)
    with pytest.raises(ldk.DataError, match="'box', which the training data lacks"):
        list(module.val_dataloader()["b"])
