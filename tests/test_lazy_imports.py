"""What a served model needs is imported without Lightning, and the public names behave as if they were not lazy."""

import importlib
import pickle
import subprocess
import sys

import pytest

import lightning_data_kit as ldk

WITHOUT_LIGHTNING = """
import importlib, sys, torch
import lightning_data_kit as ldk

assert "pandas" not in sys.modules and "DetectionDataModule" in dir(ldk)
for name in ldk.__all__:
    if name.endswith("Batch") or name in ("Augment", "TabularEncoder", "Vocab", "fuse", "read_image", "Tiles"):
        getattr(ldk, name)
for kind in ("classification", "detection", "segmentation", "tabular", "tabular.timeseries", "text"):
    importlib.import_module(f"lightning_data_kit.{kind}.kind")
assert ldk.Batch().replace(ids=torch.arange(2), more=[torch.ones(2)]).to("meta").more[0].is_meta
assert not {"lightning", "pytorch_lightning", "torchmetrics", "albumentations", "webdataset"} & sys.modules.keys()
"""


def test_batches_pipelines_and_encoders_import_no_lightning():
    subprocess.run([sys.executable, "-c", WITHOUT_LIGHTNING], check=True, timeout=120)


@pytest.mark.parametrize("package", ["", ".text", ".tabular", ".generic", ".vision", ".images", ".inspection"])
def test_every_public_name_is_there(package):
    module = importlib.import_module(f"lightning_data_kit{package}")
    assert set(module.__all__) <= set(dir(module))
    assert all(getattr(module, name) is not None for name in module.__all__)


def test_classes_pickle_and_subpackages_are_attributes():
    assert pickle.loads(b"clightning_data_kit\nTextDataModule\n.") is ldk.text.datamodule.TextDataModule


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'DetectionDatamodule'"):
        _ = ldk.DetectionDatamodule
