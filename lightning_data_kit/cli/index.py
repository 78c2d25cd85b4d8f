"""Write an index beside each shard, so that no machine has to read through the shards before it starts."""

import argparse
import json

from lightning_data_kit.engine.wording import counted
from lightning_data_kit.messages import progress
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.shards import find_shards
from lightning_data_kit.storage.shards.index import write_index
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.vision.stores.summaries import write_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("shards", nargs="+", help="tars, folders, globs, brace patterns or URLs")
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec, with URLs")


def _index(file: Tar) -> int:
    count = write_index(file)
    write_summary(file)
    return count


def run(args: argparse.Namespace) -> None:
    """Index the shards."""
    files = find_shards(args.shards, args.storage_options, any_splits=True)
    counts = concurrently(_index, files, threads=not files[0].location.is_local)
    members = sum(progress(counts, "Indexing shards", len(files), unit="shard"))
    print(f"Indexed {counted(members, 'member')} in {counted(len(files), 'shard')}")
