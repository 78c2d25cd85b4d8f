"""Write a folder of images and a folder of masks as shuffled, indexed WebDataset shards."""

import argparse
import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_data_kit.segmentation.folders import paired_folders
from lightning_data_kit.storage.shards import write_shards
from lightning_data_kit.vision.stores.folders import Folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("images", help="the folder of images, or a URL")
    parser.add_argument("masks", help="the folder of masks, which may be the same one")
    parser.add_argument("out", help="a local folder for the shards")
    parser.add_argument("--image-suffix", help="what the images' names end in, such as _leftImg8bit")
    parser.add_argument("--mask-suffix", help="what the masks' names end in, such as _gtFine_labelIds")
    parser.add_argument("--shard-mb", type=float, default=256, help="about the most MiB in a shard (%(default)s)")
    parser.add_argument("--samples-per-shard", type=int, help="the most samples in a shard, in place of --shard-mb")
    parser.add_argument("--prefix", default="shard", help="shards are called PREFIX-000000.tar (%(default)s)")
    parser.add_argument("--no-shuffle", dest="shuffle", action="store_false", help="keep the order of the names")
    parser.add_argument("--seed", type=int, default=0, help="decides the order (%(default)s)")
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec, with URLs")


def run(args: argparse.Namespace) -> None:
    """Write the shards."""
    folders = paired_folders(args.images, args.masks, args.image_suffix, args.mask_suffix, args.storage_options)
    options = {name: getattr(args, name) for name in ("shard_mb", "samples_per_shard", "prefix", "shuffle", "seed")}
    paths = write_shards(_samples(folders), args.out, **options)
    print(f"Wrote {len(folders.names):,} samples in {len(paths):,} shards to {paths[0].parent}")


def _samples(folders: Folders) -> Iterator[dict[str, Any]]:
    for index, name in enumerate(folders.names):
        sample: dict[str, Any] = {"__key__": posixpath.splitext(name)[0]}
        for role, root in folders.roots.items():
            sample[role] = (
                Path(root.path(folders.name(index, role) or "")) if root.is_local else folders.read(index, role)
            )
        yield sample
