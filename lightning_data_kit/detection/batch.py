"""The batch of a detection DataModule."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_convert

from lightning_data_kit.annotations.run_lengths import to_counts
from lightning_data_kit.detection import hugging_face
from lightning_data_kit.engine.loading.devices import all_to_device, each_to_device, each_to_host, to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.batch import ImageBatch, map_back
from lightning_data_kit.vision.box_formats import from_corners, to_corners
from lightning_data_kit.vision.fields import Schema, Warp
from lightning_data_kit.vision.fields.boxes import areas, clip_boxes, hulls, shorter_sides
from lightning_data_kit.vision.fields.instance_masks import InstanceMasks
from lightning_data_kit.vision.fields.rotated_boxes import RotatedBoxes, corners_of
from lightning_data_kit.vision.fields.values import ObjectRows, as_numpy, per_image
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shapes import Target

TargetFormat = Literal["xyxy", "xywh", "cxcywh"]

_PACKED = {"labels", "iscrowd", "image_id"}
_BOXES = {"boxes", "rotated_boxes"}
_SHAPES = get_args(Target)


class InOriginalPixels(list):
    """What `DetectionBatch.to_original` returns, so that nothing maps it a second time."""


class DetectionBatch(ImageBatch):
    """Unpacks as ``images, targets``, as torchvision's detectors take them.

    Attributes:
        targets: A dict for each image, of ``boxes`` (float32 [n, 4]), ``labels`` and ``iscrowd`` (int64 [n]), ``area``
            (float32 [n], of the mask or else the box, in pixels of the batch's image) and ``image_id`` (COCO's own if
            it is a number, else the sample's id). The DataModule's ``targets`` add ``masks``, ``keypoints`` and
            ``rotated_boxes``.
        target_format: What the four numbers of a box are. ``"cxcywh"`` is in fractions of the batch's image size.

    Example:
        >>> images, targets = batch
        >>> losses = model(images, targets)
        >>> results = batch.to_coco(model.eval()(images))
    """

    on_host = (*ImageBatch.on_host, "target_format", "_image_ids", "_category_ids")

    targets: list[dict[str, Any]]
    _image_ids: list[int | str]

    def __init__(
        self,
        schema: Schema,
        normalization: Normalization,
        target_format: TargetFormat,
        category_ids: NDArray[np.int64] | None,
    ) -> None:
        super().__init__(schema, normalization)
        self.target_format, self._category_ids = target_format, category_ids

    @property
    def image_ids(self) -> list[int | str]:
        """Each image's id in the annotations, or else its sample's id."""
        return self._image_ids

    def to_original(self, boxes_per_image: Sequence[Any], box_format: TargetFormat | None = None) -> list[Any]:
        """Map boxes from the batch's images to xyxy in the pixels of the original images.

        Args:
            boxes_per_image: For each image, a tensor of shape [n, 4], or a dict with ``boxes`` as a torchvision
                detector returns it. The result has the same form. A dict's ``area``, ``keypoints``, ``masks``,
                ``rotated_boxes`` and ``mask`` are mapped too.
            box_format: The format that they are in, if it is not ``target_format``.
        """
        if isinstance(boxes_per_image, Mapping):
            raise DataError(f"Give a list with a dict for each image, not one dict of {list(boxes_per_image)}.")
        if len(boxes_per_image) != len(self.ids):
            raise DataError(f"The batch has {len(self.ids)} images, but boxes were given for {len(boxes_per_image)}.")
        if isinstance(boxes_per_image, InOriginalPixels):
            return boxes_per_image
        return InOriginalPixels(
            self._original(index, item, box_format)
            if isinstance(item, Mapping)
            else self._original(index, {"boxes": item}, box_format)["boxes"]
            for index, item in enumerate(boxes_per_image)
        )

    def to_coco(self, outputs: Sequence[Any], box_format: TargetFormat | None = None) -> list[dict[str, Any]]:
        """Return detections as COCO results: in each file's own pixels, with the annotations' image and category ids.

        Args:
            outputs: For each image, a dict of ``boxes``, ``labels`` and ``scores``, as a torchvision detector returns
                it. Without scores each is 1, or 0 if none of its keypoints is labeled. Any ``masks`` become a
                ``segmentation``, of the pixels above a half. ``keypoints`` and ``rotated_boxes`` are given too.
            box_format: The format that the boxes are in, if it is not ``target_format``.
        """
        images, corners, labels, scores = self.detections(outputs, box_format)
        categories = labels if self._category_ids is None else self._category_ids[labels]
        boxes, shapes = from_corners(corners, "xywh").tolist(), self.shapes(outputs)
        for row, (image, shape) in enumerate(zip(images, shapes, strict=True)):
            if "scores" not in outputs[image] and _is_unlabeled(shape):
                scores[row] = 0  # it ranks last, so it cannot count against the others
        found = zip(images.tolist(), categories.tolist(), boxes, scores, shapes, strict=True)
        return [
            {"image_id": self._image_ids[image], "category_id": category, "bbox": box, "score": float(score)}
            | _as_coco(shape, box, self.original_sizes[image].tolist())
            for image, category, box, score, shape in found
            if category >= 0  # the background, or a class that these annotations do not know
        ]

    def to_transformers(self) -> dict[str, Any]:
        """Return the ``pixel_values``, ``pixel_mask`` and ``labels`` for DETR-style models, without crowds."""
        return hugging_face.model_inputs(self)

    def from_transformers(self, results: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Return detections in the form of ``targets``, for a metric, `to_original`, `to_coco` or `PredictionWriter`.

        Args:
            results: What the processor's ``post_process_object_detection`` returns without ``target_sizes``.
        """
        corners = hugging_face.corners_in_batch(self.pixel_mask, results)
        boxes = (to_device(self._geometry(own)["boxes"], self.images.device) for own in corners)
        return [{**result, "boxes": own} for result, own in zip(results, boxes, strict=True)]

    def detections(self, outputs: Sequence[Any], box_format: TargetFormat | None = None) -> tuple[NDArray, ...]:
        """Return, for all of `to_coco`'s detections, the image's place in the batch, the xyxy box, label and score."""
        if not all(isinstance(output, Mapping) and "labels" in output and output.keys() & _BOXES for output in outputs):
            raise DataError("Detections must be a list with a dict of 'boxes', 'labels' and 'scores' for each image.")
        if not isinstance(outputs, InOriginalPixels):
            outputs = [{name: own[name] for name in own.keys() & {*_BOXES, "labels", "scores"}} for own in outputs]
        found = [{"scores": torch.ones(len(own["labels"])), **own} for own in self.to_original(outputs, box_format)]
        for own, size in zip(found, self.original_sizes.tolist(), strict=True):
            if "boxes" not in own:
                own["boxes"] = clip_boxes(hulls(corners_of(as_numpy(own["rotated_boxes"]))), tuple(size))
        counts = [len(own["boxes"]) for own in found]
        if any(
            len(own["labels"]) != count or len(own["scores"]) != count for own, count in zip(found, counts, strict=True)
        ):
            raise DataError("Detections must have one label and one score for each box.")
        corners, labels, scores = (
            np.concatenate([as_numpy(torch.as_tensor(own[name])) for own in found])
            for name in ("boxes", "labels", "scores")
        )
        known = self._category_ids
        if known is not None and len(wrong := labels[(labels < 0) | (labels >= len(known))]):
            raise DataError(f"A detection has the label {wrong[0]:g}, but the classes go from 0 to {len(known) - 1}.")
        return np.repeat(np.arange(len(found)), counts), corners, labels.astype(np.int64), scores

    def shapes(self, outputs: Sequence[Any]) -> list[dict[str, NDArray]]:
        """Return, for each of the `detections`, any ``masks`` (as runs), ``keypoints`` and ``rotated_boxes``."""
        shapes, fields = [], self._predicted_schema.fields
        for index, output in enumerate(outputs):
            warp, count, columns = self.warp(index), len(output["labels"]), dict[str, Any]()
            if isinstance(outputs, InOriginalPixels):
                warp = Warp(np.eye(3), warp.size, warp.size)
            for name in (name for name in _SHAPES if output.get(name) is not None):
                field, value = fields[name], torch.as_tensor(output[name])
                if not field.is_per_object(value, count):  # keypoints of the image as a whole
                    continue
                if len(value) != count:
                    raise DataError(f"An image has {count} detections, but {len(value)} {name}.")
                if isinstance(field, InstanceMasks):
                    columns[name] = [patch.runs(warp.size[0]) for patch in field.patches_in_original(value, warp)]
                else:
                    columns[name] = as_numpy(field.to_original(value, warp))
            shapes += [{name: column[row] for name, column in columns.items()} for row in range(count)]
        return shapes

    def corners(self, boxes: torch.Tensor, box_format: TargetFormat | None = None) -> NDArray[np.float64]:
        """Return boxes in ``target_format``, or another, as xyxy in the pixels of the batch's images."""
        layout = box_format or self.target_format
        numbers = as_numpy(boxes).reshape(-1, 4)
        return to_corners(numbers, layout) * _units(layout, self.image_size)

    def pack_values(self, targets: list[Sample]) -> Any:
        if lacking := [name for name in ("boxes", "labels") if any(name not in target for target in targets)]:
            raise DataError(f"A sample has lost its {lacking[0]!r}. A transform must return the whole sample.")
        crowds = [own["iscrowd"] if "iscrowd" in own else np.zeros(len(own["boxes"])) for own in targets]
        joined = {"labels": np.concatenate([own["labels"] for own in targets]), "iscrowd": np.concatenate(crowds)}
        packed = {*_PACKED, *self.schema.fields}
        others = [{name: value for name, value in own.items() if name not in packed} for own in targets]
        return joined, [own.get("image_id") for own in targets], others

    def with_targets(self, columns: dict[str, Any], values: Any, ids: NDArray[np.int64]) -> Self:
        (joined, image_ids, others), (corners, counts, _), device = values, columns.pop("boxes"), self.images.device
        image_ids = ids.tolist() if None in image_ids else image_ids
        numbers = own if (own := np.array(image_ids)).dtype.kind == "i" else ids.copy()
        rows = self._geometry(corners) | {name: column.astype(np.int64) for name, column in joined.items()}
        if (mask_areas := getattr(columns.get("masks"), "areas", None)) is not None:
            rows["area"] = mask_areas
        parts = {name: per_image(ObjectRows(column, counts), device) for name, column in rows.items()}
        parts["image_id"] = to_device(numbers, device).unbind()
        targets = [dict(zip(parts, target, strict=True)) for target in zip(*parts.values(), strict=True)]
        if any(others):
            others = all_to_device([default_convert(other) for other in others], device)
            targets = [other | target for other, target in zip(others, targets, strict=True)]
        for name, column in columns.items():
            for target, value in zip(targets, per_image(column, device), strict=True):
                if value is not None:
                    target[name] = value
        return self.replace(targets=targets, _image_ids=image_ids)

    def columns(self) -> Mapping[str, Any]:
        names = dict.fromkeys(name for target in self.targets for name in target)
        columns = {name: [target.get(name) for target in self.targets] for name in names}
        boxes = each_to_host([target["boxes"] for target in self.targets])
        return columns | {"boxes": [torch.from_numpy(self.corners(own)) for own in boxes]}

    def with_columns(self, changed: dict[str, Any]) -> Self:
        device, counts = self.images.device, [len(own) for own in changed["boxes"]]
        geometry = self._geometry(np.concatenate(changed["boxes"]))
        columns = {name: per_image(ObjectRows(rows, counts), device) for name, rows in geometry.items()}
        for name in changed.keys() - {"boxes"}:
            columns[name] = each_to_device(changed[name], [target[name] for target in self.targets])
        if "masks" in columns and isinstance(field := self.schema.fields["masks"], InstanceMasks):
            columns["area"] = [field.areas(masks) for masks in columns["masks"]]
        targets = [
            target | {name: column[index] for name, column in columns.items()}
            for index, target in enumerate(self.targets)
        ]
        kept = [np.flatnonzero(shorter_sides(corners) > 0) for corners in changed["boxes"]]
        return self.replace(targets=self.schema.select_each(targets, kept, device))

    @property
    def _predicted_schema(self) -> Schema:
        """A model may predict what the data does not have."""
        return Schema({"masks": InstanceMasks(), "rotated_boxes": RotatedBoxes(), **self.schema.fields})

    def _geometry(self, corners: NDArray) -> dict[str, NDArray]:
        boxes = from_corners(corners, self.target_format) / _units(self.target_format, self.image_size)
        sides = (corners[:, 2:] - corners[:, :2]).astype(np.float32)
        return {"boxes": boxes.astype(np.float32), "area": sides[:, 0] * sides[:, 1]}

    def _original(self, index: int, item: Mapping[str, Any], box_format: TargetFormat | None) -> dict[str, Any]:
        warp = self.warp(index)
        unmoved = dict.fromkeys(item.keys() & {"boxes", "keypoints_scores"})  # scores can have the shape of a map
        mapped = map_back({**item, **unmoved}, self._predicted_schema, warp) | {name: item[name] for name in unmoved}
        if "boxes" not in item:
            return mapped
        boxes = torch.as_tensor(item["boxes"])
        before = self.corners(boxes, box_format)
        after = self.schema.fields["boxes"].warp(before, warp.inverse())
        numbers = {"boxes": after}
        if item.get("area") is not None:  # it changes as its box's does, so a mask's area stays a mask's
            old, new = areas(before), areas(after)
            growth = np.divide(new, old, out=np.zeros_like(new), where=old > 0)
            numbers["area"] = as_numpy(torch.as_tensor(item["area"])) * growth
        return mapped | {name: torch.from_numpy(own).float().to(boxes.device) for name, own in numbers.items()}


def _is_unlabeled(shape: dict[str, NDArray]) -> bool:
    return "keypoints" in shape and not shape["keypoints"].any()


def _as_coco(shape: dict[str, NDArray], box: list[float], size: list[int]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    if "masks" in shape:
        result["segmentation"] = {"size": size, "counts": to_counts(shape["masks"], size[0] * size[1])}
    if (points := shape.get("keypoints")) is not None:
        points = np.column_stack([points, np.ones(len(points))])[:, :3]
        if _is_unlabeled(shape):  # COCO matches such an object by points in its box, and then ignores it
            points[:, :2] = box[0] + box[2] / 2, box[1] + box[3] / 2
        result["keypoints"] = points.ravel().tolist()
    if "rotated_boxes" in shape:
        result["rotated_box"] = shape["rotated_boxes"].tolist()
    return result


def _units(layout: str, size: Size) -> Any:
    return size[::-1] * 2 if layout == "cxcywh" else 1
