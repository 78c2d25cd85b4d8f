"""The batch of a detection DataModule, and its packing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_convert
from torchvision import tv_tensors

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import all_to_device, to_device
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.batch import ImageBatch, PackedImages, Packer
from lightning_data_kit.vision.box_formats import from_corners, to_corners
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample, hulls, moved_corners, moved_points, select_boxes
from lightning_data_kit.vision.spatial import refuse_left_behind, spatial_fields
from lightning_data_kit.vision.transforms.torchvision_steps import with_corners

TargetFormat = Literal["xyxy", "xywh", "cxcywh"]

_STANDARD = {"boxes", "labels", "iscrowd", "image_id"}
_MAPPED_BACK = ("boxes", "area", "keypoints", "masks", "mask")


class _InOriginalPixels(list):
    """What `DetectionBatch.to_original` returns, so that nothing maps it a second time."""


class DetectionBatch(ImageBatch):
    """Unpacks as ``images, targets``, as torchvision's detectors take them.

    Attributes:
        targets: A dict for each image, of ``boxes`` (float32 [n, 4]), ``labels`` and ``iscrowd`` (int64 [n]), ``area``
            (float32 [n], in pixels of the batch's image) and ``image_id`` (COCO's own if it is a number, else the
            sample's id).
        target_format: What the four numbers of a box are. ``"cxcywh"`` is in fractions of the batch's image size.
    """

    on_host = (*ImageBatch.on_host, "target_format", "_image_ids", "_category_ids")

    targets: list[dict[str, Any]]
    target_format: TargetFormat
    _image_ids: list[int | str]
    _category_ids: NDArray[np.int64] | None

    def to_original(self, boxes_per_image: Sequence[Any], box_format: TargetFormat | None = None) -> list[Any]:
        """Map boxes from the batch's images to xyxy in each file's own pixels.

        Args:
            boxes_per_image: For each image, a tensor of shape [n, 4], or a dict with ``boxes`` as a torchvision
                detector returns it. The result has the same form. A dict's ``area``, ``keypoints``, ``masks`` and
                ``mask`` are mapped too.
            box_format: The format that they are in, if it is not ``target_format``.
        """
        if len(boxes_per_image) != len(self.ids):
            raise DataError(f"The batch has {len(self.ids)} images, but boxes were given for {len(boxes_per_image)}.")
        if isinstance(boxes_per_image, _InOriginalPixels):
            return boxes_per_image
        return _InOriginalPixels(
            self._original(index, item, box_format)
            if isinstance(item, Mapping)
            else self._original(index, {"boxes": item}, box_format)["boxes"]
            for index, item in enumerate(boxes_per_image)
        )

    def to_coco(self, outputs: Sequence[Any], box_format: TargetFormat | None = None) -> list[dict[str, Any]]:
        """Return detections as COCO results: in each file's own pixels, with the annotations' image and category ids.

        Args:
            outputs: For each image, a dict of ``boxes``, ``labels`` and ``scores``, as a torchvision detector returns
                it. Without scores each is 1.
            box_format: The format that the boxes are in, if it is not ``target_format``.
        """
        images, corners, labels, scores = self.detections(outputs, box_format)
        categories = labels if self._category_ids is None else self._category_ids[labels]
        found = zip(images.tolist(), categories.tolist(), from_corners(corners, "xywh").tolist(), scores, strict=True)
        return [
            {"image_id": self._image_ids[image], "category_id": category, "bbox": box, "score": float(score)}
            for image, category, box, score in found
            if category >= 0  # the background, or a class that these annotations do not know
        ]

    def detections(self, outputs: Sequence[Any], box_format: TargetFormat | None = None) -> tuple[NDArray, ...]:
        """Return, for all of `to_coco`'s detections, the image's place in the batch, the xyxy box, label and score."""
        if not all(isinstance(output, Mapping) and {"boxes", "labels"} <= output.keys() for output in outputs):
            raise DataError("Detections must be a list with a dict of 'boxes', 'labels' and 'scores' for each image.")
        if not isinstance(outputs, _InOriginalPixels):
            outputs = [{name: own[name] for name in own.keys() & {"boxes", "labels", "scores"}} for own in outputs]
        found = [{"scores": torch.ones(len(own["boxes"])), **own} for own in self.to_original(outputs, box_format)]
        counts = [len(own["boxes"]) for own in found]
        if any(
            len(own["labels"]) != count or len(own["scores"]) != count for own, count in zip(found, counts, strict=True)
        ):
            raise DataError("Detections must have one label and one score for each box.")
        corners, labels, scores = (
            np.concatenate([_numbers(torch.as_tensor(own[name])) for own in found])
            for name in ("boxes", "labels", "scores")
        )
        known = self._category_ids
        if known is not None and len(wrong := labels[(labels < 0) | (labels >= len(known))]):
            raise DataError(f"A detection has the label {wrong[0]:g}, but the classes go from 0 to {len(known) - 1}.")
        return np.repeat(np.arange(len(found)), counts), corners, labels.astype(np.int64), scores

    def corners(self, boxes: torch.Tensor, box_format: TargetFormat | None = None) -> NDArray[np.float64]:
        """Return boxes in ``target_format``, or another, as xyxy in the pixels of the batch's images."""
        layout = box_format or self.target_format
        numbers = _numbers(boxes).reshape(-1, 4)
        return to_corners(numbers, layout) * _units(layout, self._size)

    def _original(self, index: int, item: Mapping[str, Any], box_format: TargetFormat | None) -> dict[str, Any]:
        back, size = np.linalg.inv(self.matrix(index)).astype(float), self.original_sizes[index].tolist()
        if tuple(size) != self._size or not np.allclose(back, np.eye(3)):
            others = spatial_fields(item, self._size, _MAPPED_BACK)
            refuse_left_behind(others, "to_original", "Map such a field yourself, by batch.matrix(index).")
        given = {name: torch.as_tensor(item[name]) for name in _MAPPED_BACK if item.get(name) is not None}
        before = self.corners(given["boxes"], box_format)
        after = np.clip(hulls(moved_corners(before, back)), 0, size[::-1] * 2)
        numbers = {"boxes": after}
        if "area" in given:  # it changes as its box's does, so a mask's area stays a mask's
            old, new = (np.prod(corners[:, 2:] - corners[:, :2], axis=1) for corners in (before, after))
            numbers["area"] = _numbers(given["area"]) * np.divide(new, old, out=np.zeros_like(new), where=old > 0)
        if "keypoints" in given:
            numbers["keypoints"] = moved_points(_numbers(given["keypoints"]), back, (size[0], size[1]))
        mapped = {name: torch.from_numpy(own).float().to(given[name].device) for name, own in numbers.items()}
        for name in given.keys() & {"mask", "masks"}:
            mapped[name] = self._resampled_to_original(index, given[name], self.ignore_index if name == "mask" else 0)
        return {**item, **mapped}

    def _unmoved_by_torchvision(self) -> list[tuple[str, Any]]:
        found = (field for target in self.targets for field in spatial_fields(target, self._size, _STANDARD))
        return list(dict(found).items())

    def _targets_for_torchvision(self) -> Any:
        corners = np.concatenate([self.corners(target["boxes"]) for target in self.targets])
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=self._size)
        return {"boxes": boxes, "labels": torch.arange(len(boxes))}

    def _with_targets_from_torchvision(self, targets: Any, transform: Any) -> "DetectionBatch":
        size, targets = self._size, with_corners(targets, transform)
        corners = np.clip(targets["boxes"].numpy(), 0, size[::-1] * 2)
        kept = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        rows, corners, changed, first = targets["labels"].numpy()[kept], corners[kept], [], 0
        for target in self.targets:
            count = len(target["boxes"])
            own = (rows >= first) & (rows < first + count)
            picked = select_boxes(target, rows[own] - first)
            geometry = _geometry(corners[own], self.target_format, size)
            changed.append(picked | {name: torch.from_numpy(v).to(self.images.device) for name, v in geometry.items()})
            first += count
        return self.replace(targets=changed)


class _Targets(NamedTuple):
    counts: list[int]
    joined: dict[str, NDArray]  # each standard field of all the images
    image_ids: list[Any]  # the annotations' own, or None
    others: list[dict[str, Any]]


@dataclass
class DetectionPacker(Packer):
    """Carries a batch's targets as a few arrays, which the loader cuts into views."""

    batch_type: ClassVar[type[ImageBatch]] = DetectionBatch

    target_format: TargetFormat
    category_ids: NDArray[np.int64] | None

    def pack_targets(self, samples: list[Sample], canvas: Size, arena: Arena) -> _Targets:
        if lacking := [name for name in ("boxes", "labels") if any(name not in sample for sample in samples)]:
            raise DataError(f"A sample has lost its {lacking[0]!r}. A transform must return the whole sample.")
        boxes = np.concatenate([np.asarray(sample["boxes"], np.float32).reshape(-1, 4) for sample in samples])
        counts = [len(sample["boxes"]) for sample in samples]
        crowds = [sample.get("iscrowd", np.zeros(count)) for sample, count in zip(samples, counts, strict=True)]
        joined = _geometry(boxes, self.target_format, canvas)
        for name, values in (("labels", [sample["labels"] for sample in samples]), ("iscrowd", crowds)):
            joined[name] = np.concatenate(values).astype(np.int64)
        others = [{name: value for name, value in sample.items() if name not in _STANDARD} for sample in samples]
        return _Targets(counts, joined, [sample.get("image_id") for sample in samples], others)

    def finish_targets(self, packed: PackedImages, device: torch.device, buffers: BufferPool) -> dict[str, Any]:
        counts, joined, image_ids, others = packed.targets
        image_ids = packed.ids.tolist() if None in image_ids else image_ids
        numbers = own if (own := np.array(image_ids)).dtype.kind == "i" else packed.ids.copy()
        parts = {name: to_device(values, device).split(counts) for name, values in joined.items()}
        parts["image_id"] = to_device(numbers, device).unbind()
        targets = [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]
        if any(others):
            others = all_to_device([default_convert(other) for other in others], device)
            targets = [other | target for other, target in zip(others, targets, strict=True)]
        ids = {"_image_ids": image_ids, "_category_ids": self.category_ids}
        return {"targets": targets, "target_format": self.target_format, **ids}


def _numbers(values: torch.Tensor) -> NDArray[np.float64]:
    return values.detach().cpu().double().numpy()


def _units(layout: str, size: Size) -> Any:
    return size[::-1] * 2 if layout == "cxcywh" else 1


def _geometry(corners: NDArray, layout: str, size: Size) -> dict[str, NDArray]:
    boxes = from_corners(corners, layout) / _units(layout, size)
    return {
        "boxes": boxes.astype(np.float32),
        "area": np.prod(corners[:, 2:] - corners[:, :2], axis=1, dtype=np.float32),
    }
