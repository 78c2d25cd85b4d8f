"""How much of a file's resolution fused transforms can show, whatever they draw."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.transforms.algebra.draft import MOST_DETAIL_REGAINED
from lightning_data_kit.vision.transforms.fusion.rules import Library


class Outcome(NamedTuple):
    """Where some draws leave an image. Zooms are relative to the first frame."""

    size: Size
    zoom: float = 1
    most: float = 1  # that is left after the smallest frame so far
    needed: float = 0  # by an operation that has looked at the pixels
    first_resize: Size | None = None

    def needed_zoom(self, fit: Callable[[Size], float]) -> float:
        """Return the share of the resolution to decode, given the factor by which the result is then enlarged."""
        return max(self.needed, min(self.zoom * fit(self.size), self.most))


def outcomes(library: Library, transforms: Iterable[Any], before: set[Outcome]) -> set[Outcome]:
    """Return the outcomes of a list that need the most detail."""
    for transform in transforms:
        if (paths := library.paths(transform)) is not None:
            before = {after for path in paths for after in outcomes(library, path, before)}
            continue
        rule = library.rule(transform)
        assert rule
        if rule.needs_pixels:
            before = {own._replace(needed=own.needed_zoom(lambda _: 1)) for own in before}
        if rule.extremes:
            moved = {_moved(own, *extreme) for own in before for extreme in rule.extremes(transform, own.size)}
            before = moved | before if library.may_skip(transform) else moved
    return before


def _moved(before: Outcome, size: Size, factor: float) -> Outcome:
    zoom, first = before.zoom * factor, before.first_resize or (size if factor != 1 else None)
    return Outcome(size, zoom, min(before.most, zoom * MOST_DETAIL_REGAINED), before.needed, first)
