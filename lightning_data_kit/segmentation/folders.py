"""Pair a folder of images with a folder of masks."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.segmentation.pairing import grouped, matching, separated
from lightning_data_kit.storage.files import Entry, Location, PathLike
from lightning_data_kit.vision.folders import images_among
from lightning_data_kit.vision.headers import IMAGE_SUFFIXES
from lightning_data_kit.vision.stores.folders import Folders

Listed = tuple[Location, list[Entry]]

_MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".gif")
_UNSUPPORTED = (".gif", ".npy", ".avif", ".heic", ".heif", ".jp2", ".jxl", ".ppm", ".pgm", ".tga", ".exr", ".dcm")
_MAP_SUFFIXES = (".geojson", ".shp", ".gpkg", ".kml")
_SUFFIX_ADVICE = "Say what their names end in with image_suffix= and mask_suffix=."


class PairedFolders(Folders):
    """Images with masks, and the ``unused`` masks that pair with no image."""

    def __init__(self, files: dict[str, tuple[Location, Sequence[Entry | None]]], unused: Sequence[Entry]) -> None:
        super().__init__(files)
        self._left_out = f"; left out {len(unused):,} masks that pair with no image:" * bool(unused)
        self._left_out += first_few((file.name for file in unused), len(unused))

    def summary(self) -> str:
        """Say how many images have masks, and name the masks that are left out."""
        return f"{np.count_nonzero(self.sizes['mask'] >= 0):,} images with masks{self._left_out}"


def paired_folders(
    images: PathLike,
    masks: PathLike,
    image_suffix: str | None = None,
    mask_suffix: str | None = None,
    storage_options: dict[str, Any] | None = None,
    may_lack_masks: bool = False,
    fields: Mapping[str, PathLike] | None = None,
) -> PairedFolders:
    """Pair each image with the mask of the same subfolder and stem, or of the same stem but for a suffix or prefix.

    A suffix is the end of a file's name, with or without its extension. Masks that no image has are left out and named.
    Two files are a pair whatever their names. ``fields`` are the folders of further files, by role.
    """
    roots = [Location.of_folder(folder, storage_options) for folder in (images, masks)]
    if pair := [
        _single_file(root) for root in roots if root.path().lower().endswith(_MASK_SUFFIXES) and root.is_file()
    ]:
        if len(pair) == 1:
            raise DataError(f"Of {roots[0]} and {roots[1]}, only one is an image file. Give two files or two folders.")
        files = field_files(pair[0], fields or {}, image_suffix, storage_options)
        return PairedFolders({"image": pair[0], "mask": pair[1], **files}, [])
    if roots[1].path().lower().endswith(_MAP_SUFFIXES):
        raise DataError(
            f"{roots[1]} holds shapes in map coordinates, which are not read. Burn them into a mask on each image's "
            "grid, with gdal_rasterize or rasterio.features.rasterize."
        )
    (image_root, beside_images), (mask_root, beside_masks) = _listed(*roots)
    image_files = images_among(beside_images)
    mask_files = [file for file in beside_masks if file.name.lower().endswith(_MASK_SUFFIXES)]
    if roots[0].url == roots[1].url and mask_files:
        if (both := separated(mask_files, image_suffix, mask_suffix)) is None:
            raise DataError(
                f"Images and masks are both in {image_root}, with names such as {mask_files[0].name!r}. Tell them "
                "apart with mask_suffix=, or give images= and masks= a folder each."
            )
        image_files, mask_files = both
    _check_any("images", image_files, image_suffix, image_root, beside_images)
    _check_any("masks", mask_files, mask_suffix, mask_root, beside_masks)
    image_keys, mask_keys = matching((image_files, mask_files), image_suffix, mask_suffix)
    pairs = sorted((image, mask_keys.get(key, [])) for key, some in image_keys.items() for image in some)
    if several := [some for key, own in image_keys.items() for some in (own, mask_keys.get(key, [])) if len(some) > 1]:
        raise DataError(f"{' and '.join(f.name for f in several[0])} could be the same sample's. {_SUFFIX_ADVICE}")
    chosen = [found[0] if found else None for _, found in pairs]
    unused = sorted(set(mask_files).difference(chosen))
    lacking = [image.name for image, found in pairs if not found]
    if len(lacking) == len(pairs) or (lacking and not may_lack_masks):
        raise DataError(
            f"{len(lacking):,} of the {len(pairs):,} images in {image_root} have no mask in {mask_root}:"
            f"{first_few(lacking, len(lacking))}\n{_advice_for(lacking, unused)}"
        )
    if unused and not may_lack_masks:
        _check_formats(sorted(set(beside_images) - {*image_files, *mask_files}), unused, image_suffix, mask_suffix)
    paired = image_root, [image for image, _ in pairs]
    files = field_files(paired, fields or {}, image_suffix, storage_options)
    return PairedFolders({"image": paired, "mask": (mask_root, chosen), **files}, unused)


def field_files(
    images: Listed, folders: Mapping[str, PathLike], image_suffix: str | None, storage_options: dict[str, Any] | None
) -> dict[str, Listed]:
    """Return each image's file in each of some further folders. They are paired as masks are."""
    roots = {name: Location.of_folder(folder, storage_options) for name, folder in folders.items()}
    return {name: _files_for(images[1], name, root, image_suffix) for name, root in roots.items()}


def _files_for(images: list[Entry], name: str, root: Location, image_suffix: str | None) -> Listed:
    if len(images) == 1 and root.is_file():
        return _single_file(root)
    files = [file for file in root.walk() if file.name.lower().endswith(_MASK_SUFFIXES)]
    if not _tops(files) & _tops(images):
        root, files = _unwrapped(root, files, _tops(files))
    image_keys, own_keys = matching((images, files), image_suffix, None)
    found = {image: own_keys.get(key, []) for key, some in image_keys.items() for image in some}
    if odd := [image.name for image in images if len(found.get(image, [])) != 1]:
        raise DataError(
            f"{len(odd):,} of the {len(images):,} images have no {name!r} file in {root}, or several:"
            f"{first_few(odd, len(odd))}\nEach needs one with its own subfolder and stem."
        )
    return root, [found[image][0] for image in images]


def _single_file(location: Location) -> Listed:
    file = location.info()
    assert file is not None
    return location.parent, [file._replace(name=posixpath.basename(file.name))]


def _check_any(kind: str, files: list[Entry], suffix: str | None, root: Location, listed: list[Entry]) -> None:
    if grouped(files, suffix or ""):
        return
    holds = first_few((file.name for file in files or listed), len(files or listed))
    if files:
        raise DataError(f"There are no {kind} in {root} that end in {kind[:-1]}_suffix={suffix!r}. It has:{holds}")
    formats = "PNG, TIFF, BMP, WebP, JPEG or npy" + ", or GIF" * (kind == "masks")
    advice = f" It has:{holds}\nThey must be {formats} files. {_SUFFIX_ADVICE * bool(suffix)}".rstrip()
    raise DataError(f"There are no {kind} in {root}.{advice * bool(listed)}")


def _advice_for(lacking: list[str], unused: list[Entry]) -> str:
    """Say why some images may have no mask, from the masks that are left over."""
    if not unused:
        return "Add their masks or remove them, or pass on_error='skip' if they are few."
    example = f"Masks without an image have names such as {unused[0].name!r}."
    if {_stem(file.name) for file in unused}.intersection(map(_stem, lacking)):
        return f"{example} An image and its mask must lie in the same subfolder of images= and of masks=."
    return f"{example} {_SUFFIX_ADVICE} If they differ otherwise, rename them."


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def _check_formats(others: list[Entry], unused: list[Entry], image_suffix: str | None, mask_suffix: str | None) -> None:
    """Refuse to leave out masks whose images are there, in a format that is not read."""
    pictures = [file for file in others if file.name.lower().endswith(_UNSUPPORTED)]
    images, masks = matching((pictures, unused), image_suffix, mask_suffix)
    if names := [file.name for key in images if key in masks for file in images[key]]:
        raise DataError(
            f"{len(names):,} images that have a mask are not JPEG, PNG, WebP, TIFF or BMP files:"
            f"{first_few(names, len(names))}\nSave them as PNG, or pass on_error='skip' to leave them out."
        )


def _listed(images: Location, masks: Location) -> tuple[Listed, Listed]:
    """Return the files of the images' folder, and those of the masks'."""
    image_files, mask_files = _own_files(images, masks), _own_files(masks, images)
    image_tops = _tops(images_among(image_files))
    mask_tops = _tops([file for file in mask_files if file.name.lower().endswith(_MASK_SUFFIXES)])
    if image_tops & mask_tops:
        return (images, image_files), (masks, mask_files)
    return _unwrapped(images, image_files, image_tops), _unwrapped(masks, mask_files, mask_tops)


def _own_files(root: Location, other: Location) -> list[Entry]:
    """List a folder without the other one, which may lie inside it."""
    top, inner = (f"{folder.path().rstrip('/')}/".lstrip("/") for folder in (root, other))
    if inner == top or not inner.startswith(top):
        return root.walk()
    return [file for file in root.walk() if not file.name.startswith(inner[len(top) :])]


def _tops(files: list[Entry]) -> set[str]:
    return {file.name.partition("/")[0] if "/" in file.name else "" for file in files}


def _unwrapped(root: Location, files: list[Entry], tops: set[str]) -> Listed:
    """Go down into the one folder at the top of an archive that holds its pictures."""
    if root.path() or len(tops) != 1 or not (top := tops.pop()):
        return root, files
    inside = [file for file in files if file.name.startswith(f"{top}/")]
    return root.at(top), [file._replace(name=file.name[len(top) + 1 :]) for file in inside]
