"""A new kind of data in one subclass: face landmarks from a CSV, which move with the augmented image.

The CSV has a file name in its first column, then x and y for each landmark. To try it on drawn faces:

    python -c "from examples.landmarks import draw_faces; draw_faces('faces')"
    python -m examples.landmarks fit --config examples/landmarks.yaml
"""

from pathlib import Path

import cv2
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_data_kit import ImageDataModule, read_image


class Faces:
    """The samples of one CSV. With `names`, splits go by file name and errors name the file."""

    def __init__(self, csv: str, images: str | None):
        table = pd.read_csv(csv)
        self.folder = Path(images or Path(csv).parent)
        self.names = table.iloc[:, 0].to_numpy(str)
        self.points = table.iloc[:, 1:].to_numpy(np.float32).reshape(len(table), -1, 2)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return {"image": read_image(self.folder / self.names[index]), "keypoints": self.points[index]}


class LandmarksDataModule(ImageDataModule):
    """Faces with their landmarks.

    Args:
        csv: A file name, then x and y for each landmark, on each row.
        images: The folder of the images. By default the CSV's.
        occlusion: The chance that a patch of a training image is hidden.
    """

    def __init__(self, csv: str, images: str | None = None, occlusion: float = 0.0, **kwargs):
        super().__init__(csv, **kwargs)
        self.images, self.occlusion = images, occlusion

    @property
    def num_landmarks(self) -> int:
        return self.read(self.data).points.shape[1]

    def read(self, data):
        return Faces(data, self.images)

    def augment(self, sample, rng):
        if rng.random() >= self.occlusion:
            return sample
        image = sample["image"].copy()
        height, width = image.shape[:2]
        top, left = rng.integers(height), rng.integers(width)
        image[top : top + height // 6, left : left + width // 6] = 0
        return {**sample, "image": image}


class LandmarkModel(pl.LightningModule):
    """Predicts a heat map for each landmark, and takes its center of mass."""

    def __init__(self, num_landmarks: int, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 16, 5, padding=4, dilation=2),
            nn.ReLU(),
            nn.Conv2d(16, num_landmarks, 1),
        )

    def forward(self, images):
        maps = self.net(images)
        maps = maps.flatten(2).softmax(-1).view_as(maps)
        y, x = (2.0 * torch.arange(side, device=self.device) for side in maps.shape[2:])
        return torch.stack([maps.sum(2) @ x, maps.sum(3) @ y], dim=-1)

    def error(self, batch):
        images, targets = batch
        return (self(images) - targets["keypoints"]).norm(dim=-1).mean()

    def training_step(self, batch):
        return self.error(batch)

    def validation_step(self, batch):
        self.log("val_pixels", self.error(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.num_landmarks", "model.num_landmarks", apply_on="instantiate")


def main(args=None):
    return CLI(LandmarkModel, LandmarksDataModule, args=args)


def draw_faces(folder, count=200):
    """Write simple faces and their landmarks.csv: the eye on the left, the eye on the right, and the mouth."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        image = np.full((*rng.integers(80, 120, 2), 3), 40, np.uint8)
        center = np.array(image.shape[1::-1]) // 2 + rng.integers(-10, 11, 2)
        points = center + np.array([(-10, -7), (10, -7), (0, 12)])
        cv2.circle(image, center.tolist(), 26, (120, 150, 190), -1)
        for point, color in zip(points.tolist(), [(255, 255, 255), (255, 255, 255), (0, 0, 255)], strict=True):
            cv2.circle(image, point, 4, color, -1)
        cv2.imwrite(str(folder / f"{number}.png"), image)
        rows.append([f"{number}.png", *points.ravel()])
    columns = [f"{part}_{axis}" for part in ("left_eye", "right_eye", "mouth") for axis in "xy"]
    pd.DataFrame(rows, columns=["image", *columns]).to_csv(folder / "landmarks.csv", index=False)


if __name__ == "__main__":
    main()
