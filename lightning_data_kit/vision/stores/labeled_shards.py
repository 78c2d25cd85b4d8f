"""WebDataset shards in which each image has its labels in a JSON member."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.storage.ranged import RangedFile
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.shards import Shards, find_shards
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.shards.finding import TAR_ENDING
from lightning_data_kit.storage.shards.index import INDEX_SUFFIX, index_of
from lightning_data_kit.storage.store import Catalog
from lightning_data_kit.storage.tars.copies import local_copy
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.vision.shard_source import ImageMembers
from lightning_data_kit.vision.stores.request import StoreRequest
from lightning_data_kit.vision.stores.summaries import HEADER_COLUMNS, fields_in, is_image, is_json, summary_of


@dataclass(frozen=True)
class _Members(ImageMembers):
    def advice(self, role: str) -> str:
        if role == "image":
            return "Fix the shard, or say with columns={'image': ...} what the member's name ends in."
        return (
            "Each image needs one .json member with its boxes and classes, as `ldk shard` writes. If images without "
            "one have no objects, pass unlisted='background'."
        )


class LabeledShards(Shards):
    """Takes the labels from each shard's summary."""

    def read_image(self, index: int) -> bytes:
        """Read the JSON too, whose tar header shows if the summary is out of date."""
        return self.read_together([(index, role) for role in self.sizes if self.sizes[role].item(index) >= 0])[0]

    def ranged(self, index: int, role: str) -> RangedFile | None:
        self.read(index, "json")  # as in `read_image`
        return super().ranged(index, role)

    def catalog(self) -> Catalog:
        summaries = self._summaries()
        headers = [
            np.column_stack([summary[name].to_numpy() for name in HEADER_COLUMNS])[self._rows(number, summary, "image")]
            for number, summary in enumerate(summaries)
        ]
        return Catalog(np.concatenate(headers), self._records(summaries), {}, self._metadata(summaries))

    def contents(self, role: str) -> Iterator[bytes | None]:
        """Yield the bytes of each sample's JSON or ``.cls`` member in a role that all samples have."""
        for number, summary in enumerate(self._summaries()):
            yield from summary["content"].take(self._rows(number, summary, role)).to_pylist()

    def _summaries(self) -> list[pa.RecordBatch]:
        found = concurrently(self._summary, range(len(self.files)), threads=not self.is_local)
        return list(progress(found, "Reading labels", len(self.files), unit="shard"))

    def _summary(self, number: int) -> pa.RecordBatch:
        return summary_of(self.files[number], *self.members_in(number))

    def _rows(self, number: int, summary: pa.RecordBatch, role: str) -> Any:
        return np.searchsorted(
            summary["offset"].to_numpy(), self.offsets[role][slice(*self.edges[number : number + 2])]
        )

    def _records(self, summaries: list[pa.RecordBatch]) -> Iterator[Any]:
        for number, summary in enumerate(summaries):
            contents = summary["content"].take(self._rows(number, summary, "json")).to_pylist()
            for index, content in enumerate(contents, self.edges[number]):
                what = f"The JSON of {self.names[index]!r}"
                yield None if self.sizes["json"][index] < 0 else _decoded(content, what, self.files[number])

    def _metadata(self, summaries: list[pa.RecordBatch]) -> dict[str, Any]:
        """Join what the shards say of their dataset. Class lists may differ, and a shard may name no keypoints."""
        said = [
            _decoded(summary.schema.metadata.get(b"dataset") or b"{}", "The dataset's JSON", file)
            for summary, file in zip(summaries, self.files, strict=True)
        ]
        named: dict[str, Any] = next((own for own in said if "keypoint_names" in own), {})
        keypoints = {key: value for key, value in named.items() if key.startswith("keypoint_")}
        said = [own if "keypoint_names" in own else own | keypoints for own in said]
        categories: dict[str, int] = {}
        for own, file in zip(said, self.files, strict=True):
            categories |= {name: number for name, number in own.pop("categories", {}).items() if name not in categories}
            if own != said[0]:
                raise DataError(f"{self.files[0]} and {file} were written in different ways: {said[0]} and {own}.")
        return {**said[0], "categories": categories}


def open_labeled_shards(request: StoreRequest) -> LabeledShards | None:
    """Open tars that are shards, and not the archive of a folder of annotations."""
    names = request.file_names
    tars = [name for name in names if TAR_ENDING.search(name)]
    if not (tars and request.needs_catalog):
        return None
    is_indexed = any(name.endswith(INDEX_SUFFIX) for name in names)
    is_series = len({re.sub(r"\d+", "", name) for name in tars}) < len(tars)
    if not (is_indexed or is_series or all(name in tars or name.lower().endswith(".md") for name in names)):
        return None
    files = find_shards(request.data, request.storage_options)
    if not is_indexed and not _pairs_images_with_json(files[0]):
        # A series of nothing but images is shards that lack their labels, which the pairing reports.
        is_series = len(files) > 1 and (is_series or len(tars) == 1) and tars == names
        if not is_series or not all(is_image(field) or field == "cls" for field in fields_in(files[0])):
            return None
    members = _Members((("image", request.pictures["image"]), ("json", "json")), ("json",) * request.may_lack_labels)
    return LabeledShards(files, members, DiskCache.open(request.cache, request.disk_cache_gb))


def _pairs_images_with_json(file: Tar) -> bool:
    """Tell whether most images have JSON of the same name, unless that is a folder saved by LabelMe."""
    index, is_copied = index_of(file, serves_ranges := file.serves_ranges())
    members = index.to_pylist()
    images = {member["key"] for member in members if is_image(member["field"])}
    paired = [member for member in members if is_json(member["field"]) and member["key"] in images]
    if 2 * len(paired) <= len(images):
        return False
    readable = local_copy(file, serves_ranges) if is_copied else file
    return b'"imagePath"' not in readable.read(paired[0]["offset"], paired[0]["offset"] + paired[0]["size"])


def _decoded(content: bytes, what: str, file: Tar) -> Any:
    try:
        return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} in {file} cannot be read: {error}") from None
