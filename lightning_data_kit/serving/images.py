"""Serves the tasks whose inputs are images."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from lightning_data_kit.classification.kind import ClassificationKind
from lightning_data_kit.classification.source import LabeledImages
from lightning_data_kit.detection.kind import DetectionKind
from lightning_data_kit.detection.stitching import BoxStitcher
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.segmentation.kind import SegmentationKind
from lightning_data_kit.segmentation.predictions import masks_in
from lightning_data_kit.segmentation.source import UnturnedImages
from lightning_data_kit.segmentation.tasks import TASKS
from lightning_data_kit.serving.labels import label_lists, labels_or_values, only_output
from lightning_data_kit.serving.pictures import InputStore, as_file, is_file, refuse_other_ranges
from lightning_data_kit.serving.server import Server, checked_list, required
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.decoding import decode
from lightning_data_kit.vision.pixel_format import RGB
from lightning_data_kit.vision.shard_source import ShardSource


class ImageServer(Server):
    """Images without a task of the library's."""

    kind_class: ClassVar[type[ImageKind]] = ImageKind

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        super().__init__(arguments, learned, trained)
        kind = self.request(None).kind
        kind.check_image_arguments()
        kind.normalization()

    @classmethod
    def arguments_in(cls, state: State, is_ours: bool) -> State:
        facts = {"reads_files": state["class"] != "ImageDataModule"} if is_ours else {}
        return {**state.get("pixel_format", RGB.arguments()), "full_16_bits": False, **facts}

    def kind(self, request: Any) -> Any:
        return ImageKind(request, request)

    def files(self, store: Store) -> ShardSource:
        """Return the source of some image files."""
        return ShardSource(store) if self.arguments.get("apply_exif", True) else UnturnedImages(store)

    def batch(self, inputs: Any) -> Any:
        is_stack = isinstance(inputs, np.ndarray | torch.Tensor) and inputs.ndim == 4
        inputs, request = checked_list(list(inputs) if is_stack else inputs, "images"), self.request(None)
        kind = request.kind
        if self.arguments["reads_files"]:
            if self.arguments["value_range"] is None:
                refuse_other_ranges(inputs)
            store = InputStore(inputs, ["image", *kind.declared()], self.arguments.get("apply_exif", True))
            request.predict = source = kind.formatted(self.files(store))
            source.checked_format = source.pixel_format  # decoding says the same, without a trial run
            if self.arguments["full_16_bits"]:
                source.is_full_range = True
        else:
            request.predict = [self._sample(own, kind) for own in inputs]
        batch = self.loaded(request)
        is_tiled = self.arguments.get("tiles") and not self.arguments["collate"]
        return batch.replace(tiled=request) if is_tiled else batch

    def decode(self, output: Any, batch: Any) -> Any:
        return required(batch).to_original(output)

    def _sample(self, given: Any, kind: ImageKind) -> Mapping[str, Any]:
        """Return an input for a model that was trained on the user's own arrays."""
        if is_file(given):
            if kind.pixel_format != RGB:
                raise DataError("The model was trained on arrays that your code had read. Pass such arrays, not files.")
            return {"image": decode(as_file(given)).for_user(RGB)}
        return given if isinstance(given, Mapping) else {"image": given}


class ClassificationServer(ImageServer):
    """Images with classes or regression targets."""

    kind_class = ClassificationKind

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        resize = arguments["resize"] or ("letterbox" if arguments["image_size"] is None else "cover")
        super().__init__({**arguments, "resize": resize, "reads_files": True}, learned, trained)

    def kind(self, request: Any) -> Any:
        return ClassificationKind(request, request, None, None)

    def files(self, store: Store) -> ShardSource:
        return LabeledImages(store, None)

    def decode(self, output: Any, batch: Any) -> Any:
        is_multilabel = self.learned["task"] == "multilabel"
        return (label_lists if is_multilabel else labels_or_values)(output, self.classes)


class DetectionServer(ImageServer):
    """Images with boxes."""

    kind_class = DetectionKind
    fixed = {"background": True, "keypoint_pairs": None}  # noqa: RUF012

    def kind(self, request: Any) -> Any:
        return DetectionKind(request, request, None, None)

    def decode(self, output: Any, batch: Any) -> Any:
        found = self._stitched(output, batch) if self.arguments["tiles"] else required(batch).to_original(output)
        return [self._named(own) if isinstance(own, Mapping) and "labels" in own else own for own in found]

    def _named(self, found: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.classes:
            return found
        labels = torch.as_tensor(found["labels"])
        if ((labels < 0) | (labels >= len(self.classes))).any():
            raise DataError(
                f"The detections have labels from {labels.min()} to {labels.max()}, but the classes are numbered from "
                f"0 to {len(self.classes) - 1}. Leave out any rows that only pad the output."
            )
        return {**found, "label_names": labels_or_values(labels, self.classes).tolist()}

    def _stitched(self, output: Any, batch: Any) -> list[Any]:
        if self.arguments["targets"]:
            raise DataError("decode stitches the boxes of tiles, but no other targets. Use PredictionWriter for those.")

        def of_scene(scene: Any, names: Any) -> Any:
            columns = map(torch.as_tensor, scene.detections(names)[1:])
            return dict(zip(("boxes", "labels", "scores"), columns, strict=True))

        request = required(batch).tiled
        stitcher = BoxStitcher(request.splits["predict"], request.kind.empty_batch(None), of_scene)
        return stitcher.add(stitcher.pieces(batch, output))


class SegmentationServer(ImageServer):
    """Images with masks."""

    kind_class = SegmentationKind
    fixed = {"images": None, "masks": None}  # noqa: RUF012

    def kind(self, request: Any) -> Any:
        task = TASKS[request.task](request.ignore_index, None)
        return SegmentationKind(request, request, task.rules(None, None, None, None), None, task)

    @property
    def classes(self) -> Any:
        kind = self.request(None).kind
        is_known = self.learned["num_classes"] or self.arguments["task"] == "binary"
        return kind.task.outputs(kind) if is_known else None

    def decode(self, output: Any, batch: Any) -> Any:
        output = only_output(output)
        if not self.arguments["tiles"]:
            return masks_in(required(batch), output)
        request = required(batch).tiled
        stitcher = request.kind.stitcher(request.splits["predict"], "")
        return stitcher.whole_masks(stitcher.pieces(batch, output))
