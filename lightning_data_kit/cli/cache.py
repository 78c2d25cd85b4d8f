"""Show or clear what the library keeps on this machine. All of it is made again when it is needed."""

import argparse
from pathlib import Path

from tqdm import tqdm

from lightning_data_kit.engine.wording import aligned, printable
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import budget
from lightning_data_kit.storage.cache import cache_root
from lightning_data_kit.storage.housekeeping import KINDS, claimed, entries, remove, usages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="(%(default)s)")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help="%(choices)s")
    parser.add_argument("--folder", type=Path, help="a folder that was given as cache=, in place of the library's own")


def run(args: argparse.Namespace) -> None:
    """List each kind, and remove it if asked to."""
    root = args.folder.expanduser() if args.folder else cache_root()
    if not root.is_dir():
        raise DataError(f"{root} is not a folder.")
    rows = []
    for kind in args.only:
        below = KINDS[kind].in_own_folder if args.folder else kind
        if below and entries(root / below, kind):
            rows.append(_row(root / below, kind, args.action == "clear"))
    print(
        printable(root)
        + ("" if rows else ": nothing is kept" if args.only == list(KINDS) else ": none of that is kept")
    )
    for line in aligned(rows, left=(0, 2)):
        print(f"  {line}")
    if size := sum(status.st_size for file in budget.search() if (status := file.status())):
        print(f"Running jobs hold {_shown(size)} of decoded images in memory, which is freed when they end.")


def _row(folder: Path, kind: str, clear: bool) -> list[str]:
    """Return a kind's name, size and state, after clearing it if that is asked for and safe."""
    with claimed(folder, kind) as is_free:
        found = entries(folder, kind)
        size, state = sum(it.on_disk for it in usages(found)), "" if is_free else ": in use by a job"
        if clear and is_free:
            for entry in found:
                remove(entry)
            state = ": removed"
    return [kind, _shown(size), KINDS[kind].holds + state]


def _shown(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
