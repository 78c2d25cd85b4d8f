"""Recognize from a table's header which columns hold the image, the box and the class."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import is_image_name

_RETINANET = ("image", "x1", "y1", "x2", "y2", "class", "image_width", "image_height")
"""The columns of a file without a header. SKU-110K adds the last two."""

ANGLE_UNITS = {"degrees_cw": 1.0, "degrees_ccw": -1.0, "radians_cw": math.degrees(1), "radians_ccw": -math.degrees(1)}
"""The roles that say what an angle about a box's center means, each with the clockwise degrees of one unit."""

_QUADRILATERAL = ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]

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
    "angle": " ".join(
        box + word + unit
        for box in ("", "bbox", "box", "obb")
        for word in ("angle", "rotation", "rotationangle", "theta", "rot", "orientation")
        for unit in ("", "deg", "degree", "degrees", "rad", "radian", "radians")
    )
    + " degrees radians",
    "polygon": "polygon polygons segmentation points wkt geometry",
    "rle": "encodedpixels rle rlemask maskrle rles segmentation mask annotation encoding",
    "rle_rows": "",
    "keypoints": "keypoints",
    **dict.fromkeys(ANGLE_UNITS, ""),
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
    r"segmentation|polygons?|keypoints|"
    r"(rad|box|object|annotation|track|image)id|is(occluded|truncated|depiction|inside)"
)
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_RUNS, _POINTS = r"^(-1|\d+(\s+\d+)+)$", r"^-1$|\d[\s,;]+\S*\d"
_FEW_VALUES = 20
_WHEAT = {"imageid", "width", "height", "bbox", "source"}


@dataclass
class Columns:
    """The columns of a box table by their roles.

    Attributes:
        box: Four columns, eight for four corners, one that holds whole boxes, or none in a mere list of images.
        layouts: What the four numbers may be.
        fractions: Whether the dialect is known to count in fractions of the image's size.
        angles: The columns that may rotate the boxes.
        angle_unit: The clockwise degrees of one unit of those, if the user has said.
        shapes: The columns that are read as ``polygon``, ``rle``, ``rle_rows`` or ``keypoints``, by those roles.
        unused: The columns without a role.
    """

    image: str
    box: list[str]
    layouts: tuple[str, ...]
    fractions: bool
    label: str | None
    size: tuple[str, str] | None  # height, width
    iscrowd: str | None
    difficult: str | None
    angles: list[str]
    angle_unit: float | None
    shapes: dict[str, str]
    unused: list[str]

    @property
    def size_may_be_own(self) -> bool:
        """Whether the size columns could be each box's, as their names do not say that they are the image's."""
        return self.size is not None and list(map(_plain, self.size)) == ["height", "width"]


def recognize(
    table: Table,
    given: Mapping[str, object],
    reserved: Collection[object],
    targets: Collection[str],
    if_no_boxes: str | None,
) -> Columns:
    """Find each role's column.

    Args:
        table: The annotations.
        given: The user's columns by role, which win.
        reserved: Columns that the split arguments name, and that are therefore not guessed to be the class.
        targets: What is asked for beside the boxes.
        if_no_boxes: What to add to the error for a table without boxes or masks, or ``None`` if that is no error.
    """
    finder = _Finder(table, given)
    box, layouts = finder.box()
    image = finder.take("image")
    shapes = finder.shapes(targets, bool(box))
    located = box or [name for role, name in shapes.items() if role != "keypoints"]
    if image is None or (if_no_boxes is not None and not located):
        example = "{'image': 'file', 'label': 'kind', 'box': ['left', 'top', 'right', 'bottom']}"
        raise DataError(
            f"Cannot tell which columns of {table.runs[0].origin} hold the {'boxes' if image else 'image names'}. "
            f"It has {', '.join(map(repr, table.names))}. Name them, as in columns={example}, and pass box_format."
            + " For masks, the keys are 'polygon' and 'rle'." * ("masks" in targets)
            + f"\n{if_no_boxes}" * bool(if_no_boxes)
        )
    header = set(map(_plain, table.names))
    if header == _WHEAT:
        layouts = ("xywh",)
    elif [_plain(name) for name in box] == ["boxesstring"]:
        layouts = ("xyxy",)
    height, width, iscrowd, difficult = map(finder.take, ("image_height", "image_width", "iscrowd", "difficult"))
    angles = finder.angles(box)
    label = finder.take("label")
    if label is None and located and "label" not in finder.given:
        label = finder.guess_label(image, located, reserved)
    is_open_images = {"imageid", "labelname", "confidence"} <= header
    size = (height, width) if height and width else None
    used = {image, *box, label, *(size or ()), iscrowd, difficult, *angles, *shapes.values()}
    held = {_plain(name) for name in reserved if isinstance(name, str)}
    unused = [name for name in table.names if name not in used and _plain(name) not in held]
    unit = next((unit for role, unit in ANGLE_UNITS.items() if finder.given.get(role)), None)
    return Columns(image, box, layouts, is_open_images, label, size, iscrowd, difficult, angles, unit, shapes, unused)


def has_no_header(cells: Sequence[str]) -> bool:
    """Tell whether a file's first row is a RetinaNet row: a name, four numbers or empty cells, and a class."""
    numbers = [_NUMBER.fullmatch(cell.strip()) for cell in cells[1:5]]
    is_box = len(cells) >= 5 and (all(numbers) or is_image_name(cells[0]))
    return bool(cells) and (is_box or ("." in cells[0] and not any(cells[1:])))


def headerless_names(cells: Sequence[str], origin: object) -> tuple[str, ...]:
    """Name the columns of a file without a header, given its first row."""
    if not any(cells[1:]):
        return _RETINANET[: max(len(cells), 6)]
    if len(cells) > len(_RETINANET) or (
        any(not _NUMBER.fullmatch(cell.strip() or "0") for cell in cells[6:]) and (_NUMBER.fullmatch(cells[5].strip()))
    ):
        raise DataError(
            f"{origin} has no header, and its {len(cells)} columns are not an image, x1, y1, x2, y2 and a class: "
            f"{list(cells)[:12]}. Name them all, as in columns=['image', 'cx', 'cy', 'w', 'h', 'angle', 'class']."
        )
    return _RETINANET[: len(cells)]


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
            if len(listed) not in (1, 4, 8):
                raise DataError(
                    "columns['box'] must be one column that holds whole boxes, four columns, or eight for the x and y "
                    f"of four corners, not {listed}."
                )
            return [self._table.find(name) for name in listed], _BOXES[0 if len(listed) == 8 else -1][1]
        is_named = self.given.keys() & {role for roles, _ in _BOXES for role in roles}
        for corners in (_QUADRILATERAL, ["x0", "y0", *_QUADRILATERAL[:6]]):
            if not is_named and self._free.keys() >= set(corners) and self._peek("xmin") == self._free["x1"]:
                return [self._free.pop(name) for name in corners], ("xyxy",)
        for roles, layouts in sorted(_BOXES, key=lambda box: -len(self.given.keys() & set(box[0]))):
            if all(map(self._peek, roles)):
                return [name for role in roles if (name := self.take(role))], layouts
        return [], ()

    def angles(self, box: list[str]) -> list[str]:
        """Take the columns that are named like an angle and hold digits, and the last of ``x, y, w, h, r``."""
        names = [self._free[name] for name in _SPELLINGS["angle"].split() if name in self._free]
        header = self._table.names
        after = header[header.index(box[-1]) + 1 :] if len(box) == 4 else []
        if after and _plain(after[0]) in self._free.keys() & {"r", "a"} and not self._free.keys() & {"g", "b"}:
            names.append(after[0])
        names = [name for name in names if _has_digits(self._table, name)]
        for name in names:
            del self._free[_plain(name)]
        for role in (*ANGLE_UNITS, "angle"):
            if role in self.given:
                return list(map(self._table.find, _names(self.given[role])))
        return names if len(box) < 8 else []  # corners are rotated already

    def shapes(self, targets: Collection[str], has_box: bool) -> dict[str, str]:
        """Take the column of keypoints and that of masks, if they are wanted. Without a box, masks stand for it."""
        roles = ["keypoints"] * ("keypoints" in targets)
        if not has_box or "masks" in targets or "rotated_boxes" in targets:
            named = [role for role in ("rle", "rle_rows", "polygon") if self.given.get(role)]
            roles += (named or [role for role in ("rle", "polygon") if self._holds_masks(role)])[:1]
        return {role: name for role in roles if (name := self.take(role))}

    def _holds_masks(self, role: str) -> bool:
        """Judge a column by its cells too, as ``segmentation`` may hold either kind, and ``mask`` names of files."""
        if (name := self._peek(role)) is None:
            return False
        cells = self._table.text(name).drop_null()
        pattern = _RUNS if role == "rle" and "rle" not in _plain(name) else _POINTS
        return not len(cells) or bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())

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


def _has_digits(table: Table, name: str) -> bool:
    is_flat = not pa.types.is_nested(table.column(name).type)
    return is_flat and bool(pc.any(pc.match_substring_regex(table.text(name), r"\d")).as_py())


def _words(name: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _names(value: object) -> list[str]:
    return [] if value is None else [str(name) for name in value] if isinstance(value, list | tuple) else [str(value)]


def _role(key: object) -> str:
    key = str(key)
    if key in _SPELLINGS:
        return key
    if role := next((role for role, spellings in _SPELLINGS.items() if _plain(key) in spellings.split()), None):
        return role
    raise DataError(f"columns= has the unknown key {key!r}. {suggestion(key, _SPELLINGS)}")
