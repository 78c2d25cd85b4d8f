"""Labels that come as one JSON value for each image, in shards or in a table's rows, as a table of objects."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from lightning_data_kit.errors import DataError

SHAPE_FIELDS = {"segmentation": "masks", "keypoints": "keypoints", "rotated_box": "rotated_boxes"}
"""The fields of an object that are in COCO's form or torchvision's, and the target that each gives."""

_BOX = re.compile(r"b?box(es)?|bounding_?box(es)?|x_?min|x1|left|c?x|x_?cent(er|re)", re.IGNORECASE)
_NESTED = (list, dict)


class Records:
    """Takes records apart into the values of images and those of objects.

    A record's objects are a list of dicts or a dict of lists: the record itself, or one of its fields.

    Args:
        records: One for each image.
        container: The field that holds the objects, if the user has named it.
        box_names: Further names of a box's fields, as the user has given them.
        shapes: The `SHAPE_FIELDS` to keep, as JSON.

    Attributes:
        of_images: By name, each image's plain value or ``None``.
        of_objects: By name, each object's value or ``None``.
        counts: How many objects each image has.
        held: The `SHAPE_FIELDS` that any object has.
        unread: The records' other fields.
        has_place: Whether any record has a place for objects, even an empty one.
        has_angles: Whether any ``rotated_box`` is not upright.
        is_flat: Whether a record is one object, and not a list of them.
    """

    def __init__(
        self, records: Iterable[Any], container: str | None, box_names: Collection[str], shapes: Collection[str]
    ) -> None:
        self._container, self._box_names, self._shapes = container, box_names, shapes
        self.of_images: dict[str, list[Any]] = {}
        self.of_objects: dict[str, list[Any]] = {}
        self.counts: list[int] = []
        self.held, self.unread, self._is_box = set[str](), set[str](), dict[str, bool]()
        self.has_place = self.has_angles = self.is_flat = False
        self._total, self._containers = 0, {"objects", "annotations"}
        for record in records:
            self._add({"objects": record} if isinstance(record, list) else record if isinstance(record, dict) else {})
        for columns, length in ((self.of_images, len(self.counts)), (self.of_objects, self._total)):
            for values in columns.values():
                values += [None] * (length - len(values))

    def _add(self, record: dict[str, Any]) -> None:
        objects, used = self._objects_in(record)
        lengths = {len(values) for values in objects.values()}
        if len(lengths) > 1:
            listing = ", ".join(f"{len(values)} in {name!r}" for name, values in objects.items())
            raise DataError(f"The objects of sample {len(self.counts)} have lists of different lengths: {listing}.")
        for name, values in objects.items():
            if name in SHAPE_FIELDS:
                self.held.update([name] * any(values))
                if name == "rotated_box":
                    self.has_angles |= any(box[-1] for box in values if box and isinstance(box, list))
                if name not in self._shapes:
                    continue
                values = [msgspec.Raw(msgspec.json.encode(value)) for value in values]
            _extend(self.of_objects.setdefault(name, []), self._total, values)
        own = record["columns"] if isinstance(record.get("columns"), dict) else {}
        for name, value in (own | record).items():
            if not isinstance(value, _NESTED):
                _extend(self.of_images.setdefault(name, []), len(self.counts), [value])
            elif value and name not in used and value is not own:
                self.unread.add(name)
        self.counts.append(max(lengths, default=0))
        self._total += self.counts[-1]

    def _objects_in(self, record: dict[str, Any]) -> tuple[Mapping[str, list[Any]], Collection[str]]:
        """Return the objects as a dict of lists, and the record's fields that they were made of."""
        names = [name for name, value in record.items() if self._are_objects(value)]
        if self._container:
            names = [self._container] if isinstance(record.get(self._container), _NESTED) else []
        if len(names) > 1:
            raise DataError(f"Any of {names} could hold the objects. Name one, as in columns={{'objects': ...}}.")
        self._containers.update(names)
        if names or any(record.get(name, 0) in ([], None) for name in self._containers):
            self.has_place = True
            return _as_lists(record[names[0]] if names else []), names
        box = None if self._container else next((record[name] for name in record if self._names_box(name)), None)
        if box is None:
            return {}, ()
        self.has_place = True
        if isinstance(box, list) and (not box or isinstance(box[0], _NESTED) or not self._has_whole_boxes(record)):
            lists = {name: value for name, value in record.items() if isinstance(value, list)}
            # A list of another length, such as the image's shape, is not about objects, unless it is their classes.
            own = {
                name: it for name, it in lists.items() if len(it) == len(box) or re.search("label|class|categ", name)
            }
            return _as_lists(own), own
        self.is_flat = True
        return _as_lists([record]), record

    def _are_objects(self, value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and isinstance(value[0], dict) and any(map(self._names_box, value[0]))
        return isinstance(value, dict) and any(self._names_box(n) and isinstance(it, list) for n, it in value.items())

    def _names_box(self, name: str) -> bool:
        if name not in self._is_box:
            self._is_box[name] = name in self._box_names or bool(_BOX.fullmatch(name))
        return self._is_box[name]

    def _has_whole_boxes(self, record: dict[str, Any]) -> bool:
        return any("box" in name.lower() for name in record if self._names_box(name))


def _as_lists(objects: Any) -> dict[str, list[Any]]:
    """Return a dict of lists, in which a box that is a dict has become a field for each of its numbers."""
    if isinstance(objects, list):
        objects = [own if isinstance(own, dict) else {"bbox": own} for own in objects]
        names = dict.fromkeys(name for own in objects for name in own)
        lists = {name: [own.get(name) for own in objects] for name in names}
    else:
        lists = {name: values for name, values in objects.items() if isinstance(values, list)}
    for name in [name for name, values in lists.items() if values and isinstance(values[0], dict) and "box" in name]:
        lists |= _as_lists(lists.pop(name))
    return lists


def _extend(column: list[Any], start: int, values: list[Any]) -> None:
    column += [None] * (start - len(column))
    column += values
