"""The images of several parts, in any stores, as one source."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_data_kit.engine.parts.layout import Joined, Layout
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.sources import ImageSource


class JoinedImages(Joined, ImageSource):
    """Has each sample decoded by the source of its part. That gets what `ReadAhead` has fetched for it."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.stored_fields = layout.sources[0].stored_fields

    @property
    def cache_key(self) -> str:  # type: ignore[override]
        """Follows the members', which change once their classes are known."""
        keys = [getattr(source, "cache_key", "") for source in self.part_layout.sources]
        return repr(keys) if all(keys) else ""

    @property
    def cache_slot(self) -> str:
        """Names the files, whatever their state."""
        return repr([getattr(source, "cache_slot", source.cache_key) for source in self.part_layout.sources])

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        source, own = self._located(index)
        return source.pixels(own, wanted, _fetched(extra, index - own))

    def fields(self, index: int, extra: Any = None) -> Sample:
        source, own = self._located(index)
        return source.fields(own, _fetched(extra, index - own))

    def field_pixels(self, index: int, first: Pixels, extra: Any, caches: Mapping[str, Any]) -> dict[str, Pixels]:
        source, own = self._located(index)
        fetched = _fetched(extra, index - own)
        return source.field_pixels(own, first, fetched, {})  # a member would look in the caches by its own ids

    def original_size(self, index: int) -> Size | None:
        source, own = self._located(index)
        return source.original_size(own)

    def _located(self, index: int) -> tuple[ImageSource, int]:
        piece, own = self.part_layout.located(index)
        return piece.source, own


def _fetched(extra: Any, start: int) -> Any:
    return extra.get(start) if extra else None
