"""A detection DataModule for a format of your own: here KITTI's, a text file for each image.

python -m examples.detection_kitti fit --config examples/detection.yaml --data.annotations label_2 --data.images image_2
"""

from pathlib import Path

import pandas as pd

from examples.detection import CLI, ScoredDetector
from lightning_data_kit import DetectionDataModule


class KittiDataModule(DetectionDataModule):
    """KITTI's labels. Matching images, checks, splits and augmentation all come from the base class.

    Args:
        annotations: The folder of label files.
        most_occluded: Leave out objects that are more hidden than this, from 0 to 3.
    """

    def __init__(self, annotations: str, most_occluded: int = 2, **kwargs):
        super().__init__(annotations, **kwargs)
        self.most_occluded = most_occluded

    def read(self, data):
        if data is self.predict:  # images without labels
            return super().read(data)
        rows = []
        for file in sorted(Path(data).glob("*.txt")):
            objects = [line.split() for line in file.read_text().splitlines() if line.strip()]
            kept = [cells for cells in objects if cells[0] != "DontCare" and int(cells[2]) <= self.most_occluded]
            rows += [(file.stem, cells[0], *cells[4:8]) for cells in kept] or [(file.stem, *[None] * 5)]
        return super().read(pd.DataFrame(rows, columns=["image", "label", "xmin", "ymin", "xmax", "ymax"]))


def main(args=None):
    return CLI(ScoredDetector, KittiDataModule, args=args)


if __name__ == "__main__":
    main()
