"""The labeled images of several parts as one source."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_data_kit.classification.pipelines import Interpolation
from lightning_data_kit.classification.targets import ClassTargets, NumberTargets, Targets
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.parts import JoinedImages
from lightning_data_kit.labels.classes import sorted_classes


class JoinedLabeledImages(JoinedImages):
    """Its members are `LabeledImages`."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.targets = _joined(layout)

    @property
    def labels(self) -> Any:
        """What ``sampler="balanced"`` goes by."""
        return None if self.targets is None else self.targets.for_splits

    def with_interpolation(self, interpolation: Interpolation) -> "JoinedLabeledImages":
        """Return the same images, to be decoded whole and resized by Pillow."""
        pieces = self.part_layout.pieces
        return JoinedLabeledImages(
            Layout([piece._replace(source=piece.source.with_interpolation(interpolation)) for piece in pieces])
        )


def _joined(layout: Layout) -> Targets | None:
    each = [source.targets for source in layout.sources]
    kinds = [_described(own) for own in each]
    if len(set(kinds)) > 1:
        found = ", ".join(f"{piece.name!r} has {kind}" for piece, kind in zip(layout.pieces, kinds, strict=True))
        raise DataError(f"The parts must have the same kind of labels, but {found}.")
    if not isinstance(first := each[0], ClassTargets):
        return first and NumberTargets(np.concatenate([own.values for own in each]), first.columns)
    samples = np.concatenate([own.samples + start for own, start in zip(each, layout.edges, strict=False)])
    labels = np.concatenate([np.array(own.labels, object)[own.codes] for own in each])
    listed = first.listed
    if any(own.listed != listed for own in each):
        names = zip(each, layout.pieces, strict=True)
        listed = sorted_classes(name for own, piece in names for name in own.classes(piece.source.names, piece.name))
    are_folders = any(own.are_folders for own in each)
    return replace(ClassTargets.of(first.task, samples, labels, listed), are_folders=are_folders)


def _described(targets: Targets | None) -> str:
    if isinstance(targets, NumberTargets):
        return f"the regression targets {[name.casefold() for name in targets.columns]}"
    return "none" if targets is None else f"those for {targets.task}"
