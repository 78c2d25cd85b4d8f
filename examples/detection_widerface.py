"""A detection DataModule for a format of your own: here WIDER FACE's, one text file with a block for each image.

python -m examples.detection_widerface fit --config examples/detection.yaml \
    --data.annotations wider_face_train_bbx_gt.txt --data.images WIDER_train/images
"""

from pathlib import Path

import pandas as pd

from examples.detection import CLI, ScoredDetector
from lightning_data_kit import DetectionDataModule


class WiderFaceDataModule(DetectionDataModule):
    """WIDER FACE's labels. Matching images, checks, splits and augmentation all come from the base class.

    Args:
        annotations: The text file. An image's name is followed by its number of faces, and then by a line for each:
            x, y, width, height, blur, expression, illumination, invalid, occlusion and pose.
        most_blurred: Leave out faces that are more blurred than this, from 0 to 2.
    """

    def __init__(self, annotations: str, most_blurred: int = 2, **kwargs):
        super().__init__(annotations, **kwargs)
        self.most_blurred = most_blurred

    def read(self, data):
        if data is self.predict:  # images without labels
            return super().read(data)
        rows, lines = [], iter(Path(data).read_text().strip().splitlines())
        for image in lines:
            count = int(next(lines))
            faces = [list(map(int, next(lines).split())) for _ in range(max(count, 1))]  # none is a line of zeros
            kept = [face for face in faces[:count] if face[4] <= self.most_blurred and not face[7]]
            rows += [(image, "face", *face[:4]) for face in kept] or [(image, *[None] * 5)]
        return super().read(pd.DataFrame(rows, columns=["image", "label", "xmin", "ymin", "w", "h"]))


def main(args=None):
    return CLI(ScoredDetector, WiderFaceDataModule, args=args)


if __name__ == "__main__":
    main()
