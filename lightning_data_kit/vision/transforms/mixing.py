"""Training samples made of several: mosaics of four, blends of two, and objects pasted from one onto another."""

import dataclasses
from collections.abc import Callable

import cv2
import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.fields.instance_masks import InstanceMasks
from lightning_data_kit.vision.footprints import footprint
from lightning_data_kit.vision.resampling import Matrix, Size, scaled
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.pasting import pasted
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline
from lightning_data_kit.vision.transforms.ranges import between

SizedSample = tuple[Sample, Size]
"""A valid sample as it was decoded, and the frame of its fields."""

_MEETING_POINT = 0.25, 0.75  # where a mosaic's images may meet, in shares of the canvas
_BLEND = 0.4, 0.6
_PIECES = 4  # of a mosaic


class Mixing:
    """Does the ``mosaic``, ``mixup`` and ``copy_paste`` of the one `Augment` among a split's transforms that has them.

    Each image goes through the transforms before that `Augment` on its own, and the mixture through those after it.
    """

    def __init__(self, pipeline: ImagePipeline, augment: Augment, until: float) -> None:
        """Take the split's transforms, that `Augment`, and the first epoch without mixing."""
        place = next(place for place, own in enumerate(pipeline.transforms) if own is augment)
        self._before = dataclasses.replace(pipeline, transforms=pipeline.transforms[: place + 1])
        self._after = dataclasses.replace(pipeline, transforms=pipeline.transforms[place + 1 :], max_side=None)
        self._augment, self._schema, self.until = augment, pipeline.schema, until

    def batch_mates(self, ids: list[int], epoch: int) -> list[list[int]]:
        """Return the first partners of each sample of a rank's batch, or nothing unless they are to come from it.

        They lie a quarter of the batch apart. Ranks take turns at the samples of a step, so these are the same samples
        on any number of ranks whose batches are a multiple of four.
        """
        if not self._augment.mix_within_batch or epoch >= self.until or len(ids) < _PIECES:
            return []
        distances = [quarters * len(ids) // _PIECES for quarters in range(1, _PIECES)]
        return [[ids[(place + distance) % len(ids)] for distance in distances] for place in range(len(ids))]

    def mixed(
        self, first: SizedSample, partner: Callable[[], SizedSample], canvas: Size, rng: np.random.Generator
    ) -> Sample | None:
        """Return a finished mixture of a sample and its partners, or ``None`` if the draws leave it alone."""
        mosaic, mixup, second_mosaic, blend = rng.random(4).tolist()
        augment = self._augment
        _check(first[0], augment, self._schema)
        pastes = augment.copy_paste > 0 and rng.random() < augment.copy_paste
        if mosaic >= augment.mosaic and mixup >= augment.mixup and not pastes:
            return None

        def layer(piece: SizedSample, draw: float) -> Sample:
            if draw < augment.mosaic:
                return self._mosaic([piece, partner(), partner(), partner()], canvas, rng)
            return self._before.apply(*piece, rng, canvas)[0]

        sample = layer(first, mosaic)
        if pastes:
            donor = self._before.apply(*partner(), rng, canvas)[0]
            sample = pasted(sample, donor, self._schema, augment.min_visibility, rng)
        if mixup < augment.mixup:
            other, share = layer(partner(), second_mosaic), between(_BLEND, blend)
            image = cv2.addWeighted(sample["image"], share, other["image"], 1 - share, 0)
            sample = {**self._schema.join([sample, other]), "image": image.reshape(sample["image"].shape)}
        return self._after.apply(sample, canvas, rng, canvas)[0]

    def _mosaic(self, pieces: list[SizedSample], canvas: Size, rng: np.random.Generator) -> Sample:
        """Lay four images, each as large as it would be alone, corner to corner. Each is resampled once."""
        draw = self._augment.draws.draw(canvas, canvas, rng)
        y, x = (round(side * between(_MEETING_POINT, rng.random())) for side in canvas)
        parts: list[Sample] = []
        footprints = []
        for corner, piece in zip(rng.permutation(4).tolist(), pieces, strict=True):
            sample, size, _ = self._before.prepared(*piece, rng)
            placed = draw._replace(matrix=draw.matrix @ _at_corner(size, canvas, x, y, corner))
            onto = parts[0]["image"] if parts else np.zeros((*canvas, sample["image"].shape[2]), sample["image"].dtype)
            parts.append(self._augment.moved(sample, size, placed, canvas, self._schema, onto))
            if draw.retouching:
                footprints.append(footprint(size, placed.matrix, canvas))
        mosaic = self._schema.join(parts)
        return draw.retouching.applied(mosaic, self._schema, footprints) if draw.retouching else mosaic


def _at_corner(size: Size, canvas: Size, x: int, y: int, corner: int) -> Matrix:
    height, width = scaled(size, min(canvas[0] / size[0], canvas[1] / size[1]))
    left, top = x - width * (corner % 2), y - height * (corner // 2)
    return np.array([[width / size[1], 0, left], [0, height / size[0], top], [0, 0, 1]])


def _check(sample: Sample, augment: Augment, schema: Schema) -> None:
    """Refuse targets that would describe only one of the images."""
    has_boxes, per_image = sample.get("boxes") is not None, schema.per_image_fields(sample)
    pixels = [name for name, field in per_image.items() if field.primitive(sample[name]) in ("mask", "image")]
    if augment.cutmix or (augment.mixup_alpha, augment.cutmix_alpha) != (Augment.mixup_alpha, Augment.cutmix_alpha):
        raise DataError("Augment's cutmix, mixup_alpha and cutmix_alpha are for ImageClassificationDataModule.")
    if augment.copy_paste and not isinstance(schema.fields.get("masks"), InstanceMasks):
        raise DataError("Augment(copy_paste=) needs instance masks: pass DetectionDataModule(targets=['masks']).")
    if augment.mixup and (pixels or not has_boxes):
        unmixable = next(iter(pixels), "mask")
        raise DataError(f"Augment(mixup=) is for samples with boxes and no {unmixable}. Blend others in augment_batch.")
    if not (has_boxes or pixels):
        raise DataError("Augment(mosaic=) is for samples with boxes or a mask.")
    if others := [name for name in per_image if name not in pixels]:
        raise DataError(f"Images with {others[0]} can only be mixed if each box has its own, in the first dimension.")
