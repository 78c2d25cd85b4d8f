"""Class lists that an earlier release stored keep their numbering, also where a fresh one would differ."""

import json
from pathlib import Path

import pandas as pd
import PIL.Image
import pytest

from lightning_data_kit import DetectionDataModule, TabularDataModule, TextDataModule

CASES = json.loads(Path(__file__).with_name("released_states.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['kind']}-{case['labels'][0]}")
def test_a_stored_class_list_keeps_its_numbering(case, tmp_path):
    labels, arguments = case["labels"], {"val": None, "shuffle": False, "num_workers": 0, **case["arguments"]}
    frame = pd.DataFrame({"x": [row / 2 for row in range(len(labels))], "text": "a b", "y": labels})
    if case["kind"] == "boxes":
        PIL.Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
        boxes = pd.DataFrame({"filename": "a.png", "label": labels, "xmin": 1, "ymin": 1, "xmax": 9, "ymax": 9})
        module = DetectionDataModule(boxes, tmp_path, **arguments)
    elif case["kind"] == "text":
        module = TextDataModule(frame, "text", "y", **arguments)
    else:
        module = TabularDataModule(frame, "y", **arguments)
    module.load_state_dict(case["state"])
    batch = next(iter(module.train_dataloader()))
    assert (batch.targets[0]["labels"] if case["kind"] == "boxes" else batch.target).tolist() == case["numbers"]
