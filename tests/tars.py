"""Small tars, and images whose masks can be told from their pixels."""

import io
import tarfile

import numpy as np
import PIL.Image


def encoded(array, kind="PNG", **options):
    out = io.BytesIO()
    if kind == "npy":
        np.save(out, array)
    else:
        (array if isinstance(array, PIL.Image.Image) else PIL.Image.fromarray(array)).save(out, kind, **options)
    return out.getvalue()


def pair(number, size=(24, 32)):
    """Return an image, and a mask of classes 0 to 2. A pixel's red is 100 times its class, and its blue the number."""
    mask = (
        np.random.default_rng(number).integers(0, 3, (size[0] // 8, size[1] // 8), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    return np.dstack([mask * 100, np.full_like(mask, 200), np.full_like(mask, number % 256)]), mask


def pair_members(numbers, image="png", mask="mask.png", key="{:04d}"):
    """Return the (name, bytes) of some pairs."""
    kinds = {"jpg": "JPEG", "jpeg": "JPEG", "npy": "npy"}
    return [
        (f"{key.format(number)}.{field}", encoded(array, kinds.get(field.rpartition(".")[2].lower(), "PNG")))
        for number in numbers
        for field, array in zip((image, mask), pair(number), strict=True)
    ]


def write_tar(path, members, mode="w", date=0, **options):
    """Write (name, bytes) members, or (name, text) for a hard link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.LNKTYPE, data, b""
            info.size, info.mtime = len(data), date
            tar.addfile(info, io.BytesIO(data))
    return path


def pair_shards(folder, counts=(13, 2, 15)):
    """Write uneven shards of pairs, numbered from 0."""
    edges = np.cumsum([0, *counts])
    for number in range(len(counts)):
        write_tar(folder / f"part-{number}.tar", pair_members(range(*edges[number : number + 2])), date=10**9)
    return folder
