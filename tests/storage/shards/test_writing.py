import json
import os
import subprocess
import tarfile

import numpy as np
import PIL.Image
import pytest
import torch
import webdataset
from torch.utils.data import TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from lightning_data_kit import DataError, SegmentationDataModule, ShardDataModule, write_shards
from lightning_data_kit.storage.shards import writing
from tests.tars import encoded, pair


def stock(paths):
    return list(webdataset.WebDataset([str(path) for path in paths], shardshuffle=False))


def test_shards_are_shuffled_even_indexed_and_read_by_stock_tools(tmp_path):
    samples = {
        f"{n}": {"__key__": f"{n}", "jpg": encoded(pair(n)[0], "JPEG"), "cls": n, "json": [n]} for n in range(23)
    }
    paths = write_shards(iter(samples.values()), tmp_path / "a", samples_per_shard=10)
    assert [len(stock([path])) for path in paths] == [8, 8, 7]
    assert sorted(os.listdir(tmp_path / "a")) == [f"shard-00000{n}.tar{end}" for n in range(3) for end in ("", ".ldk")]
    assert len({path.stat().st_mode for path in (tmp_path / "a").iterdir()}) == 1
    keys = [sample["__key__"] for sample in stock(paths)]
    assert keys != list(samples) and sorted(keys) == sorted(samples)
    for sample in stock(paths):
        own = samples[sample["__key__"]]
        assert (sample["jpg"], int(sample["cls"]), json.loads(sample["json"])) == (own["jpg"], own["cls"], own["json"])
    assert len(subprocess.run(["tar", "tf", paths[0]], capture_output=True, check=True).stdout.split()) == 24
    again = write_shards(IterableWrapper(list(samples.values())), tmp_path / "b", samples_per_shard=10)
    assert [path.read_bytes() for path in again] == [path.read_bytes() for path in paths]
    assert len(write_shards(samples.values(), tmp_path / "c", shard_mb=0.015)) == 4


def test_every_form_of_a_pair_comes_back(tmp_path):
    image, mask = pair(1)
    (tmp_path / "i.PNG").write_bytes(encoded(image))
    (tmp_path / "m.npy").write_bytes(encoded(mask, "npy"))
    forms = [
        (image, mask.astype(np.int64)),
        (torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(mask)[None].long()),
        (PIL.Image.fromarray(image), PIL.Image.fromarray(mask).convert("P")),
        {"image": tmp_path / "i.PNG", "mask": str(tmp_path / "m.npy"), "__key__": "v1.2/a.b"},
        {"image": encoded(image), "mask": encoded(mask), "__key__": "v1.2/a.b"},
        {"png": image, "mask.png": mask},
    ]
    paths = write_shards(forms, tmp_path / "out")
    images, masks = next(iter(SegmentationDataModule(paths, val=None, num_workers=0).train_dataloader()))
    assert len(stock(paths)) == len(masks) == 6
    assert (masks.numpy() == mask).all() and ((images * 255).round().permute(0, 2, 3, 1).numpy() == image).all()


def test_a_map_dataset_of_labeled_images(tmp_path):
    dataset = TensorDataset(torch.zeros(5, 3, 8, 8, dtype=torch.uint8), torch.arange(5))
    module = ShardDataModule(write_shards(dataset, tmp_path), extra_keys=["cls"], val=None, num_workers=0)
    assert sorted(next(iter(module.train_dataloader())).targets["cls"].tolist()) == [0, 1, 2, 3, 4]


def test_refusals(tmp_path):
    before = write_shards([{"txt": "a"}], tmp_path)[0].read_bytes()
    for samples, options, message in [
        ([{"txt": "b"}], {}, "exists already"),
        ([], {"prefix": "x"}, "no samples"),
        ([{"txt": "b"}, 5], {"prefix": "x"}, "sample 1 .*must be a dict"),
        ([{"image": np.zeros((4, 4, 3))}], {"prefix": "x"}, "must be uint8"),
        ([{"image": "nowhere.jpg"}], {"prefix": "x"}, "nowhere.jpg"),
    ]:
        with pytest.raises(DataError, match=message):
            write_shards(samples, tmp_path, **options)
    assert (tmp_path / "shard-000000.tar").read_bytes() == before and len(os.listdir(tmp_path)) == 2


def test_no_shard_has_its_name_until_all_are_whole(tmp_path, monkeypatch):
    add, seen = tarfile.TarFile.addfile, []

    def failing(tar, *arguments):
        seen.append(list(tmp_path.rglob("*.tar")))
        if len(seen) == 5:
            raise KeyboardInterrupt
        add(tar, *arguments)

    monkeypatch.setattr(writing.tarfile.TarFile, "addfile", failing)
    with pytest.raises(KeyboardInterrupt):
        write_shards([{"txt": "a"}] * 6, tmp_path, samples_per_shard=2)
    assert not any(seen) and not os.listdir(tmp_path)


@pytest.mark.parametrize("field", ["png", "tif"])
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_a_dark_frame_keeps_its_16_bits(tmp_path, field, dtype):
    frames = [np.full((8, 8), 200, dtype), np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)]
    write_shards(({field: frame, "mask.png": np.zeros_like(frame)} for frame in frames), tmp_path, shuffle=False)
    module = SegmentationDataModule(tmp_path, classes=["a", "b"], val=None, shuffle=False, num_workers=0, cache=False)
    assert module.batch_at(0, 0).images[0].max() == pytest.approx(200 / 65535, abs=1 / 255)
