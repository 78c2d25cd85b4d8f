import PIL.ImageDraw
import pytest
import torch

import lightning_data_kit as ldk


@pytest.mark.parametrize(
    ("scores", "caption"),
    [
        ([], "predicted: 0"),
        ([0.2, 0.45], "predicted: 0 (best score 0.45)"),
        ([0.9], "predicted: 1 (score 0.5 or more)"),
    ],
)
def test_the_caption_of_detections_is_whole_on_a_small_image(tmp_path, monkeypatch, scores, caption):
    module = ldk.DetectionDataModule(ldk.toy.shapes(tmp_path, count=5), image_size=64, num_workers=0)
    written = []
    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", lambda self, place, text, *_, **__: written.append(text))
    found = {"boxes": torch.tensor([2.0, 2, 30, 30]).repeat(len(scores), 1), "scores": torch.tensor(scores)}
    module.preview("val", predictions=[found])
    assert caption in written
