"""A shard that is written again with the same size and headers, as a reproducible build or a relabeling does."""

import io
import os
import tarfile

import cv2
import numpy as np
import pytest

from lightning_data_kit import ImageClassificationDataModule
from lightning_data_kit.storage.shards import find_shards
from lightning_data_kit.storage.shards.index import write_index
from lightning_data_kit.vision.stores.summaries import write_summary


def write(path, labels, value, is_dated):
    picture = cv2.imencode(".bmp", np.full((8, 8, 3), value, np.uint8))[1].tobytes()
    with tarfile.open(path, "w") as tar:
        for number, label in enumerate(labels):
            for field, content in (("bmp", picture), ("cls", label.encode())):
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size, member.mtime = len(content), 1_700_000_000 * is_dated
                tar.addfile(member, io.BytesIO(content))
    if not is_dated:
        os.utime(path, (1, 1))


@pytest.mark.parametrize(("is_indexed", "is_dated"), [(False, False), (True, False), (True, True)])
def test_its_new_labels_and_pixels_are_read(tmp_path, monkeypatch, is_indexed, is_dated):
    def read():
        more = {"image_size": 8, "shuffle": False, "num_workers": 0, "cache": tmp_path / "decoded", "batch_size": 4}
        ((images, labels),) = ImageClassificationDataModule(path, val=None, **more).loader("train")
        return labels.tolist(), round(images.max().item() * 255)

    monkeypatch.setenv("LDK_CACHE_DIR", str(tmp_path / "cache"))
    write(path := tmp_path / "shard.tar", "0011", 10, is_dated)
    if is_indexed:
        (shard,) = find_shards(path, None)
        write_index(shard)
        write_summary(shard)
    assert read() == ([0, 0, 1, 1], 10)
    write(path, "1010", 20, is_dated)
    assert read() == ([1, 0, 1, 0], 20)
