"""Show or clear what the library keeps on this machine. All of it is made again when it is needed."""

import argparse
import contextlib
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from lightning_data_kit.engine.inspection.findings import printable
from lightning_data_kit.engine.inspection.report import aligned
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import IN_USE, cache_root

if sys.platform != "win32":
    import fcntl


class Kind(NamedTuple):
    """Files of one sort."""

    holds: str
    names: str  # a pattern, in which H is a hexadecimal digit
    in_own_folder: str | None = None  # where they lie below a folder given as ``cache=``


KINDS = {
    "decoded": Kind("decoded images", r"H{16}\.ldk-cache", "."),
    "shards": Kind("parts of remote shards", r"H{32}\.shard1", "shards"),
    "unpacked": Kind("unpacked shards", r"H{32}\.tar|H{16}\.lock"),
    "tables": Kind("large tables, parsed", r"H{24}(\.(lock|partial|old))?", "lightning_data_kit-tables"),
    "text": Kind("tokenised text", r"H{32}\.tokens|(corpus|texts)-\d+-H{16}\.(npz|lock)", "."),
    "tar-indexes": Kind("indexes of shards", r"H{32}\.(arrow|lock)"),
    "shard-tables": Kind("samples of sets of shards", r"H{32}\.(arrow|lock)"),
    "image-sizes": Kind("sizes of images", r"\d+-H{16}\.(npz|lock)"),
    "masks": Kind("class counts of masks", r"H{16}\.(npz|lock)"),
}
_SAFE_IN_USE = ("decoded", "shards")  # a job that loses these decodes or fetches again
_TABLE_FILES = {"cells", "sizes", "index.json", "value.json", "ids", "numeric", "categorical", "target", "weight"}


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
    rows, notes = [], []
    for name in args.only:
        if (below := KINDS[name].in_own_folder if args.folder else name) and _entries(root / below, name):
            with _claimed(root / below, name) as is_free:
                entries = _entries(root / below, name)
                clears = is_free and args.action == "clear"
                rows.append([name, _shown(sum(map(_size, entries)))])
                notes.append(KINDS[name].holds + (": removed" if clears else "" if is_free else ": in use by a job"))
                for entry in entries if clears else ():
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
    print(printable(root) + ": nothing is kept" * (not rows))
    for row, note in zip(aligned(rows) if rows else [], notes, strict=True):
        print(f"  {row}  {note}")
    if size := _in_memory():
        print(f"Running jobs hold {_shown(size)} of decoded images in memory, which is freed when they end.")


def _entries(folder: Path, name: str) -> list[Path]:
    """List the library's own files by their names, half-written ones included. A folder may hold the user's too."""
    own = KINDS[name].names.replace("H", "[0-9a-f]")
    matches = re.compile(rf"{own}|\.({own})\.\w{{8}}").fullmatch
    paths = [path for path in folder.glob("*") if matches(path.name) and not path.is_symlink()]
    if name == "tables":
        return [p for p in paths if (p.suffix == ".lock" if p.is_file() else _holds_only(p, _TABLE_FILES))]
    # Only in the library's own folder does so loose a name tell a tokenising that was killed.
    unfinished = [path.parent for path in folder.glob(f".{'?' * 8}/tokens") if folder == cache_root() / "text"]
    return [path for path in paths if path.is_file()] + [path for path in unfinished if _holds_only(path, {"tokens"})]


def _holds_only(folder: Path, names: set[str]) -> bool:
    return not folder.is_symlink() and {path.name for path in folder.glob("*")} <= names


@contextlib.contextmanager
def _claimed(folder: Path, name: str) -> Iterator[bool]:
    """Tell whether a folder's files can go, and keep new jobs waiting meanwhile."""
    with contextlib.ExitStack() as stack:
        is_free = name in _SAFE_IN_USE
        if sys.platform != "win32" and not is_free:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(stack.enter_context((folder / IN_USE).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = True
        yield is_free


def _size(path: Path) -> int:
    """Return the room that a file or folder takes, which for a sparse file is less than its length."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():
            return sum(map(_size, path.iterdir()))
        return min((status := path.stat()).st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return 0


def _in_memory() -> int:
    sizes = {}
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(link)).startswith(f"/memfd:ldk-cache-{os.getuid()}-"):
                sizes[target] = os.stat(link).st_size
    return sum(sizes.values())


def _shown(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
