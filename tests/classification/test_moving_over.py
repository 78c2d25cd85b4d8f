"""What people bring with them, and data that grows after a checkpoint."""

import pytest
import torch
from torchvision.datasets import ImageFolder

from lightning_data_kit import DataError, Part
from tests.classification.pictures import class_folders, labels_by_name, module


def test_the_transforms_of_timm_give_their_own_pixels(tmp_path):
    create_transform = pytest.importorskip("timm.data").create_transform
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "val", each=1, first=100)
    training = create_transform(16, is_training=True, auto_augment="rand-m9")
    dm = module(tmp_path, train_transforms=training, eval_transforms=create_transform(16))
    expected = torch.stack([image for image, _ in ImageFolder(tmp_path / "val", create_transform(16))])
    torch.testing.assert_close(next(iter(dm.val_dataloader())).images, expected)
    assert next(iter(dm.train_dataloader())).images.shape[1:] == (3, 16, 16)


def test_a_class_added_after_a_checkpoint_stops_only_training(tmp_path):
    first = module(class_folders(tmp_path, names=["b", "c"]), test=0.2)
    held_out, state = labels_by_name(first, "test"), first.state_dict()
    class_folders(tmp_path, names=["a"], first=100)
    later, dropping = module(tmp_path, test=0.2), module(tmp_path, test=0.2, label_map={"a": None})
    later.load_state_dict(state)
    assert labels_by_name(later, "test") == held_out
    with pytest.raises(DataError, match="the checkpoint's") as refusal:
        labels_by_name(later)
    assert "classes=" not in str(refusal.value)
    dropping.load_state_dict(state)
    assert {name[0] for name in labels_by_name(dropping)} == {"b", "c"}


def test_a_list_of_class_folders_points_to_parts(tmp_path):
    folders = [class_folders(tmp_path / "one", names=["a", "b"]), class_folders(tmp_path / "two", ["b", "c"], first=50)]
    with pytest.raises(DataError, match=r"Part\(one\)"):
        module(folders).setup("fit")
    assert module(list(map(Part, folders))).classes == ["a", "b", "c"]
