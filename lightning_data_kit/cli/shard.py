"""Write images with their annotations, masks or classes as shuffled, indexed WebDataset shards."""

import argparse
import io
import json
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import cv2
import PIL.Image

from lightning_data_kit.annotations import recording
from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import read_annotations
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.annotations.stored import read_store
from lightning_data_kit.annotations.targets import NoTargetError
from lightning_data_kit.classification import ImageClassificationDataModule
from lightning_data_kit.classification import recording as class_recording
from lightning_data_kit.classification.targets import Task
from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.engine.wording import counted, printable_lines
from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.folders import paired_folders
from lightning_data_kit.segmentation.mask_files import stored_mask
from lightning_data_kit.segmentation.masks import at_image_size
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.shards import find_shards, write_shards
from lightning_data_kit.storage.store import Store
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.vision.box_formats import BoxFormat
from lightning_data_kit.vision.pixel_checks import PixelFormatError
from lightning_data_kit.vision.resampling import Image, Size, scaled
from lightning_data_kit.vision.shapes import Target
from lightning_data_kit.vision.shard_source import ShardSource
from lightning_data_kit.vision.sources import ImageSource, header_of
from lightning_data_kit.vision.stores import StoreRequest, open_store
from lightning_data_kit.vision.stores.folders import Folders
from lightning_data_kit.vision.stores.summaries import write_summary

_KEEP_AS_IT_IS = "A smaller PNG would lose that, so leave out --max-side, and pass max_side= to the DataModule."
_JPEG_QUALITY = 95
_ANNOTATION_SUFFIXES = (*FORMATS, "yaml", "yml", "xml", "data")

Sample = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    forms = "ANNOTATIONS OUT [--images FOLDER]", "IMAGES MASKS OUT", "FOLDERS_OR_TABLE OUT --task TASK"
    parser.usage = "\n       ".join(f"%(prog)s {form} [options]" for form in forms)
    parser.add_argument("inputs", nargs="+", help="annotations of any format, or a folder of images and one of masks")
    parser.add_argument("out", help="a local folder for the shards")
    parser.add_argument("--max-side", type=int, help="shrink larger images, with their labels, to this longest side")
    parser.add_argument("--shard-mb", type=float, default=256, help="about the most MiB in a shard (%(default)s)")
    parser.add_argument("--samples-per-shard", type=int, help="the most samples in a shard, in place of --shard-mb")
    parser.add_argument("--prefix", default="shard", help="shards are called PREFIX-000000.tar (%(default)s)")
    parser.add_argument("--no-shuffle", dest="shuffle", action="store_false", help="keep the order of the names")
    parser.add_argument("--seed", type=int, default=0, help="decides the order (%(default)s)")
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec, with URLs")
    masks = parser.add_argument_group("with masks")
    masks.add_argument("--image-suffix", help="what the images' names end in, such as _leftImg8bit")
    masks.add_argument("--mask-suffix", help="what the masks' names end in, such as _gtFine_labelIds")
    labels = parser.add_argument_group("with class folders or a table of labels, as for ImageClassificationDataModule")
    labels.add_argument("--task", choices=get_args(Task), help="also takes --images, --split, --classes and --encoding")
    labels.add_argument("--target", nargs="+", help="the table's columns of labels")
    labels.add_argument("--label-separator", help="what stands between several labels in one cell")
    labels.add_argument("--image-key", help="the table's column of images")
    boxes = parser.add_argument_group("with annotations, as for DetectionDataModule")
    boxes.add_argument("--images", help="the folder of the images; by default that of the annotations")
    boxes.add_argument("--split", choices=("train", "val", "test"), default="train", help="of a dataset with splits")
    boxes.add_argument("--targets", nargs="*", choices=get_args(Target), help="by default all that there are")
    boxes.add_argument("--box-format", choices=get_args(BoxFormat))
    boxes.add_argument("--columns", type=json.loads, metavar="JSON", help="by role, or a list of names")
    boxes.add_argument("--classes", nargs="+", default=(), help="the names, for a format that has only numbers")
    boxes.add_argument("--unlisted", choices=("ignore", "background"), default="ignore")
    boxes.add_argument("--no-exif", dest="apply_exif", action="store_false", help="as apply_exif=False")
    boxes.add_argument("--encoding")


def run(args: argparse.Namespace) -> None:
    """Write the shards."""
    check_count("--max-side", args.max_side)
    if len(args.inputs) > 2:
        raise DataError("Give annotations and an output folder, or images, masks and an output folder.")
    files = [name for name in args.inputs if suffixes(name)[0][1:] in _ANNOTATION_SUFFIXES]
    if len(args.inputs) == 2 and len(files) == 1:
        args.images, args.inputs = args.inputs[args.inputs[0] == files[0]], files
    if not args.task and (args.target or args.label_separator or args.image_key):
        raise DataError("--target, --label-separator and --image-key need --task.")
    read = _with_labels if args.task else _with_boxes if len(args.inputs) == 1 else _with_masks
    count, sample, metadata = read(args)
    options = {name: getattr(args, name) for name in ("shard_mb", "samples_per_shard", "prefix", "shuffle", "seed")}
    paths = write_shards(_each(sample, count), args.out, metadata=metadata, **options)
    for file in find_shards(paths):
        write_summary(file)
    print(f"Wrote {counted(count, 'sample')} in {counted(len(paths), 'shard')} to {paths[0].parent}")


def _each(sample: Callable[[int], Sample], count: int) -> Iterator[Sample]:
    for index in range(count):
        try:
            yield sample(index)
        except DataError as error:
            raise DataError(f"Could not write sample {index}: {error}") from None


def _with_masks(args: argparse.Namespace) -> tuple[int, Callable[[int], Sample], None]:
    images, masks = args.inputs
    source = ShardSource(paired_folders(images, masks, args.image_suffix, args.mask_suffix, args.storage_options))

    def sample(index: int) -> Sample:
        found: Sample = {role: _file(source.store, index, role) for role in ("image", "mask")}
        own = header_of(source.image_bytes(index))[:2] if args.max_side else (0, 0)
        if (size := _shrunk(own, args.max_side)) != own:
            mask = _shrunk_mask(source.member(index, "mask"), own, size, source.names[index])
            found = {"image": _shrunk_image(source, index, size, source.names[index]), "mask": mask}
        return {"__key__": posixpath.splitext(source.names[index])[0], **found}

    return len(source), sample, None


def _with_labels(args: argparse.Namespace) -> tuple[int, Callable[[int], Sample], dict[str, Any]]:
    if len(args.inputs) > 1:
        raise DataError("With --task, give the class folders or the table of labels, and an output folder.")
    names = "images", "target", "task", "label_separator", "image_key", "encoding", "storage_options"
    options = {name: getattr(args, name) for name in names}
    state = run_of(ImageClassificationDataModule(args.inputs[0], classes=args.classes or None, **options))
    if args.split != "train" and not state.splits.is_separate(args.split):
        raise DataError(f"{args.inputs[0]} has no {args.split} folder with the classes of its training folder.")
    fitted = state.fitted()
    source: Any = state.source(args.split)
    if fitted["classes"]:
        source.targets.check_known(fitted["classes"], source.names, args.inputs[0])
    labels = list(class_recording.label_members(source, fitted))

    def sample(index: int) -> Sample:
        name = str(source.names[index])
        own = header_of(source.image_bytes(index))[:2] if args.max_side else (0, 0)
        size = _shrunk(own, args.max_side)
        image = _file(source.store, index, "image") if size == own else _shrunk_image(source, index, size, name)
        return {"__key__": posixpath.splitext(name)[0], "image": image, **labels[index]}

    return len(source), sample, class_recording.metadata_of(fitted)


def _with_boxes(args: argparse.Namespace) -> tuple[int, Callable[[int], Sample], dict[str, Any]]:
    try:
        targets = _targets(args) if args.targets is None else args.targets
        source, reader = _read(args, targets)
    except DataError as error:
        raise DataError(f"{error}\nFor class folders, or a table of labels without boxes, give --task.") from None
    print(printable_lines(reader.summary(source) + "".join(f"\n- with {target}" for target in targets)))
    columns = recording.image_columns(source, reader.unused)

    def sample(index: int) -> Sample:
        own, name = tuple(source.sizes[index].tolist()), str(source.names[index])
        size = _shrunk(own, args.max_side)
        image = _file(source.store, index, "image") if size == own else _shrunk_image(source, index, size, name)
        record = recording.record_of(source, index, size, columns)
        return {"__key__": posixpath.splitext(name)[0], "image": image, "json": record}

    return len(source), sample, recording.metadata_of(source, reader.apply_exif)


def _read(args: argparse.Namespace, targets: list[str]) -> tuple[BoxSource, Reader]:
    roles = args.columns if isinstance(args.columns, dict) else {}
    reader = Reader(roles, args.box_format, args.unlisted, args.apply_exif, "raise", (), targets)
    wish = StoreRequest(args.inputs[0], args.split, {"image": roles.get("image")}, needs_catalog=True)
    wish.may_lack_labels, wish.storage_options = args.unlisted == "background", args.storage_options
    if not args.images and (store := open_store(wish)) is not None:
        return read_store(store, reader, True, wish.cache), reader
    images = Location.of_folder(args.images, args.storage_options) if args.images else None
    options = ReadOptions.of(args.encoding, None if roles else args.columns, None)
    request = Request(
        args.split, args.storage_options, options, images, roles.get("label"), args.box_format, targets, args.classes
    )
    annotations = read_annotations(args.inputs[0], request)
    return reader.labeled(annotations, images, True, lambda root, names: names), reader


def _targets(args: argparse.Namespace) -> list[str]:
    """Return the targets that the annotations have. One that they have only in part is an error."""
    found = []
    for target in get_args(Target):
        try:
            _read(args, [target])
        except NoTargetError:
            continue
        except DataError as error:
            _read(args, [])  # which raises a fault that is not this target's
            raise DataError(f"{error}\nTo write the shards without {target}, give --targets with the others.") from None
        found.append(target)
    return found


def _file(store: Store, index: int, role: str) -> Path | bytes | None:
    """Return a sample's file as it is. A local one is only named, so that it is read once."""
    if isinstance(store, Folders) and store.roots[role].is_local:
        return Path(store.roots[role].path(store.name(index, role) or ""))
    return store.read(index, role)


def _shrunk(size: Size, max_side: int | None) -> Size:
    return scaled(size, max_side / max(size)) if max_side and max(size) > max_side else size


def _shrunk_image(source: ImageSource, index: int, size: Size, name: str) -> bytes:
    """Return an upright copy without EXIF: a JPEG of a JPEG, and else a PNG."""
    try:
        pixels = source.pixels(index, lambda _: size)
    except PixelFormatError as error:
        raise DataError(f"{name} has {error.found}. {_KEEP_AS_IT_IS}") from None
    except DataError as error:
        raise DataError(f"{name}: {error}") from None
    if pixels.missing is not None:
        raise DataError(f"{name} has pixels without data. {_KEEP_AS_IT_IS}")
    if pixels.image.dtype != "uint8":
        return cv2.imencode(".png", cv2.cvtColor(pixels.image, cv2.COLOR_RGB2BGR))[1].tobytes()
    image = PIL.Image.fromarray(pixels.image)
    is_jpeg = source.image_bytes(index).startswith(b"\xff\xd8")
    image.save(out := io.BytesIO(), "JPEG" if is_jpeg else "PNG", quality=_JPEG_QUALITY)
    return out.getvalue()


def _shrunk_mask(data: bytes, own: Size, size: Size, name: str) -> bytes | Image:
    """Return a mask with the same stored values and palette. A lossy one stays lossy, so that it is read as before."""
    stored = stored_mask(data)
    if stored.missing is not None:
        raise DataError(f"The mask of {name} has pixels without data. {_KEEP_AS_IT_IS}")
    values = at_image_size(stored.values, own, repr(name))
    values = cv2.resize(values, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    if stored.colors is None and not stored.is_lossy:
        return values
    image = PIL.Image.fromarray(values)
    if stored.colors is not None:
        image.putpalette(stored.colors.astype("uint8").tobytes())
    image.save(out := io.BytesIO(), "JPEG" if stored.is_lossy else "PNG", quality=_JPEG_QUALITY)
    return out.getvalue()
