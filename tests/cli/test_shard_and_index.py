import shutil
import tarfile

import pytest

from lightning_data_kit import SegmentationDataModule
from lightning_data_kit.cli import main
from tests.tars import encoded, pair, pair_shards


@pytest.mark.parametrize("zipped", [False, True])
def test_shard_keeps_the_bytes_and_refuses_to_overwrite(tmp_path, capsys, zipped):
    originals = set()
    for folder, suffix, kind, at in (("images", "_img.jpg", "JPEG", 0), ("masks", "_label.png", "PNG", 1)):
        (tmp_path / "set" / folder).mkdir(parents=True)
        for number in range(5):
            originals.add(data := encoded(pair(number)[at], kind))
            (tmp_path / "set" / folder / f"v1.{number}{suffix}").write_bytes(data)
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    folders = [f"zip://{name}::{archive}" if zipped else f"{tmp_path}/set/{name}" for name in ("images", "masks")]
    command = ["shard", *folders, str(tmp_path / "out"), "--samples-per-shard", "3"]
    assert main(command) == 0
    assert "5 samples in 2 shards" in capsys.readouterr().out
    written = set()
    for path in (tmp_path / "out").glob("*.tar"):
        with tarfile.open(path) as tar:
            written |= {tar.extractfile(member).read() for member in tar}
    assert written == originals
    assert SegmentationDataModule(tmp_path / "out").num_classes == 3
    assert main(command) == 1
    assert "exists already" in capsys.readouterr().err


def test_index(tmp_path, capsys):
    assert main(["index", str(pair_shards(tmp_path))]) == 0
    assert "60 members in 3 shards" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.tar.ldk"))) == 3
    (tmp_path / "page.tar").write_text("<html>")
    assert main(["index", str(tmp_path)]) == 1
    assert "page.tar is not a tar file" in capsys.readouterr().err
