"""Recognise from a table's header which columns hold the image, the box and the class."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import is_image_name

RETINANET = ("image", "x1", "y1", "x2", "y2", "class", "image_width", "image_height")
"""The columns of a file without a header. SKU-110K adds the last two."""

# For each role, its spellings without case and punctuation, the most telling first.
_SPELLINGS = {
    "image": "filename imagepath imagename imagefile imagefilename imgpath imgname filepath image img file path fname "
    "imageid imgid patientid frame id name",
    "label": "classname labelname categoryname class label category labels classes cls clsname classid "
    "labelid categoryid clsid catid name",
    "xmin": "xmin x1 left xtl minx bboxleft topleftx",
    "ymin": "ymin y1 top ytl miny bboxtop toplefty",
    "xmax": "xmax x2 right xbr maxx bboxright bottomrightx",
    "ymax": "ymax y2 bottom ybr maxy bboxbottom bottomrighty",
    "x": "bboxx boxx x",
    "y": "bboxy boxy y",
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "w": "bboxwidth boxwidth bboxw boxw w width",
    "h": "bboxheight boxheight bboxh boxh h height",
    "box": "bbox box bboxes boxes boundingbox boxesstring",
    "image_width": "imagewidth imgwidth imagew imgw width",
    "image_height": "imageheight imgheight imageh imgh height",
    "iscrowd": "iscrowd isgroupof crowd",
    "difficult": "difficult isdifficult",
}
# The sets of columns that make a box, each with the layouts that it may mean, the usual one first.
_BOXES: list[tuple[tuple[str, ...], tuple[str, ...]]] = [
    (("xmin", "ymin", "xmax", "ymax"), ("xyxy",)),
    (("xmin", "ymin", "w", "h"), ("xywh",)),
    (("cx", "cy", "w", "h"), ("cxcywh",)),
    (("x", "y", "w", "h"), ("xywh", "cxcywh")),
    (("box",), ("xyxy", "xywh", "cxcywh")),
]
_LABEL_WORDS = re.compile(r".*(class(es)?|labels?|category|categories|types?)|cls|cat|species|kind|tags?")
_NOT_LABELS = re.compile(
    r"source|domain|split|set|subset|fold(er)?|id|index|unnamed|is|annotator|labell?er|user|worker|video|frame|camera|"
    r"date|time|url|path|area|score|confidence|pose|occluded|truncated|difficult|width|height|depth|size|count|"
    r"(rad|box|object|annotation|track|image)id|is(occluded|truncated|depiction|inside)"
)
_FEW_VALUES = 20
_WHEAT = {"imageid", "width", "height", "bbox", "source"}


@dataclass
class Columns:
    """The columns of a box table by their roles.

    Attributes:
        box: Four columns, one that holds whole boxes, or none in a mere list of images.
        layouts: What the four numbers may be.
        fractions: Whether the dialect is known to count in fractions of the image's size.
    """

    image: str
    box: list[str]
    layouts: tuple[str, ...]
    fractions: bool
    label: str | None
    size: tuple[str, str] | None  # height, width
    iscrowd: str | None
    difficult: str | None


def recognise(table: Table, given: Mapping[str, object], reserved: Collection[object], need_boxes: bool) -> Columns:
    """Find each role's column.

    Args:
        table: The annotations.
        given: The user's columns by role, which win.
        reserved: Columns that the split arguments name, and that are therefore not guessed to be the class.
        need_boxes: Whether a table without box columns is an error.
    """
    finder = _Finder(table, given)
    box, layouts = finder.box()
    image = finder.take("image")
    if image is None or (need_boxes and not box):
        example = "{'image': 'file', 'label': 'kind', 'box': ['left', 'top', 'right', 'bottom']}"
        raise DataError(
            f"Cannot tell which columns of {table.runs[0].origin} hold the {'boxes' if image else 'image names'}. "
            f"It has {', '.join(map(repr, table.names))}. Name them, as in columns={example}, and pass box_format."
        )
    header = set(map(_plain, table.names))
    if header == _WHEAT:
        layouts = ("xywh",)
    elif [_plain(name) for name in box] == ["boxesstring"]:
        layouts = ("xyxy",)
    height, width, iscrowd, difficult = map(finder.take, ("image_height", "image_width", "iscrowd", "difficult"))
    label = finder.take("label")
    if label is None and box and "label" not in finder.given:
        label = finder.guess_label(image, box, reserved)
    is_open_images = {"imageid", "labelname", "confidence"} <= header
    size = (height, width) if height and width else None
    return Columns(image, box, layouts, is_open_images, label, size, iscrowd, difficult)


def has_no_header(cells: Sequence[str]) -> bool:
    """Tell whether a file's first row is a RetinaNet row: a name, four numbers or gaps, and a class."""
    numbers = [re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell.strip()) for cell in cells[1:5]]
    is_box = len(cells) >= 5 and (all(numbers) or is_image_name(cells[0]))
    return bool(cells) and (is_box or ("." in cells[0] and not any(cells[1:])))


class _Finder:
    """Hands out each column for one role at most."""

    def __init__(self, table: Table, given: Mapping[str, object]) -> None:
        self._table = table
        self.given = {_role(key): value for key, value in given.items()}
        named = [name for value in self.given.values() for name in _names(value)]
        taken = set(map(table.find, named))
        self._free = {_plain(name): name for name in reversed(table.names) if name not in taken}

    def _peek(self, role: str) -> str | None:
        if role in self.given:
            return next(map(self._table.find, _names(self.given[role])), None)
        return next((self._free[name] for name in _SPELLINGS[role].split() if name in self._free), None)

    def take(self, role: str) -> str | None:
        if (name := self._peek(role)) is not None:
            self._free.pop(_plain(name), None)
        return name

    def box(self) -> tuple[list[str], tuple[str, ...]]:
        if listed := _names(self.given.get("box")):
            if len(listed) not in (1, 4):
                raise DataError(f"columns['box'] must be one column that holds whole boxes, or four, not {listed}.")
            return [self._table.find(name) for name in listed], _BOXES[-1][1]
        for roles, layouts in sorted(_BOXES, key=lambda box: -len(self.given.keys() & set(box[0]))):
            if all(map(self._peek, roles)):
                return [name for role in roles if (name := self.take(role))], layouts
        return [], ()

    def guess_label(self, image: str, box: list[str], reserved: Collection[object]) -> str | None:
        """Take the one column left that is named like a class or, failing that, whose words vary within an image."""
        held = {_plain(name) for name in reserved if isinstance(name, str)}
        left = [name for plain, name in self._free.items() if plain]
        sure = possible = [name for name in left if any(map(_LABEL_WORDS.fullmatch, _words(name)))]
        if not sure:
            unknown = [n for n in left if _plain(n) not in held and not any(map(_NOT_LABELS.fullmatch, _words(n)))]
            verdicts = {name: self._is_label(name, image, box[0]) for name in unknown}
            sure = [name for name, verdict in verdicts.items() if verdict]
            possible = sure or [name for name, verdict in verdicts.items() if verdict is None]
        if len(possible) > 1 or possible != sure:
            raise DataError(
                f"{'Any of' if len(possible) > 1 else 'The column'} {', '.join(map(repr, sorted(possible)))} could be "
                f"the class in {self._table.runs[0].origin}. "
                "Name it, as in columns={'label': ...}, or pass columns={'label': None} if there is only one class."
            )
        return next(iter(sure), None)

    def _is_label(self, name: str, image: str, box: str) -> bool | None:
        """Judge a column by its values beside the boxes. ``None`` means that they cannot tell."""
        table = self._table
        if pa.types.is_nested(table.column(name).type):
            return False
        has_box = table.column(box).is_valid()
        rows = pa.table({"image": table.text(image), "value": table.text(name)}).filter(has_box).to_pandas().dropna()
        values, images, pairs = rows["value"].nunique(), rows["image"].nunique(), len(rows.drop_duplicates())
        if not 0 < values <= max((len(rows) if pairs > images else images) // 2, _FEW_VALUES):
            return False
        numbers, words = table.try_numbers(name)
        if len(words):
            return True if pairs > images else None
        return False if values == 1 or np.nansum(numbers % 1) else None


def _words(name: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _names(value: object) -> list[str]:
    return [] if value is None else [str(name) for name in value] if isinstance(value, list | tuple) else [str(value)]


def _role(key: str) -> str:
    if key in _SPELLINGS:
        return key
    if role := next((role for role, spellings in _SPELLINGS.items() if _plain(key) in spellings.split()), None):
        return role
    raise DataError(f"columns maps a role to a column, but {key!r} is no role. {suggestion(key, _SPELLINGS)}")
