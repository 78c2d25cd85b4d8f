"""Join a folder of images to a CSV of labels with datapipes, write shards of the result, and train on those.

The CSV has the columns ``image``, a path below the folder, and ``label``.

    python -m examples.datapipe_join fit --config examples/datapipe_join.yaml
"""

import csv
from pathlib import Path

from torch.utils.data.datapipes.iter import FileLister

from examples.dataset import CLI, Classifier
from lightning_data_kit import ShardDataModule, write_shards


def read_labels(table: str) -> dict[str, str]:
    with open(table, encoding="utf-8-sig", newline="") as file:
        return {row["image"]: row["label"] for row in csv.DictReader(file)}


def joined(images: str, labels: dict[str, str], classes: list[str]):
    """Return a datapipe of each image that has a label, as a sample for `write_shards`."""
    files = FileLister(images, recursive=True).map(Path)
    named = files.map(lambda path: (path.relative_to(images).as_posix(), path)).filter(lambda item: item[0] in labels)
    if missing := labels.keys() - {name for name, _ in named}:
        raise FileNotFoundError(f"{images} lacks {len(missing)} images of the table, such as {min(missing)}.")
    return named.map(lambda item: {"__key__": item[0], "image": item[1], "cls": classes.index(labels[item[0]])})


class JoinedShards(ShardDataModule):
    """Trains on shards, which it writes first if there are none.

    Args:
        shards: The folder for the shards.
        images: The folder of images.
        table: The CSV of labels.
    """

    def __init__(self, shards: str, images: str, table: str, **kwargs):
        super().__init__(shards, extra_keys=["cls"], **kwargs)
        self.images, self.labels = images, read_labels(table)
        self.classes = sorted(set(self.labels.values()))
        self.num_classes = len(self.classes)

    def prepare_data(self):
        if not any(Path(self.data).glob("*.tar")):
            write_shards(joined(self.images, self.labels, self.classes), self.data)
        super().prepare_data()


class ShardClassifier(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch.images, batch.targets["cls"]


def main(args=None):
    return CLI(ShardClassifier, JoinedShards, args=args)


if __name__ == "__main__":
    main()
