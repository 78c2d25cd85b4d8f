"""Read all of a DataModule's data, and report what is unreadable, mislabeled or on both sides of a split."""

import argparse
import contextlib
import sys
from pathlib import Path

from lightning_data_kit.cli import config
from lightning_data_kit.errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    config.add_arguments(parser)
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write JSON to a file, or else print it")
    parser.add_argument("--html", metavar="FILE", help="write one page with an overview of the data, and the findings")
    parser.add_argument("--groups", metavar="FILE", help="write the groups of copies to a .json file for group_by")
    parser.add_argument("--strict", action="store_true", help="exit with status 1 for warnings too")


def run(args: argparse.Namespace) -> int:
    """Check the data, and return 1 if it has errors."""
    for path in filter(None, (args.json, args.html, args.groups)):
        if path.lower().endswith(config.YAML_SUFFIXES):
            raise DataError(f"{path} would be written over. Put the config before --json, --html and --groups.")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is no part of the report
        report = config.datamodule(args).check()
    print(report.to_json() if args.json == "-" else report)
    if args.json not in (None, "-"):
        Path(args.json).write_text(report.to_json(), "utf-8")
    if args.html:
        Path(args.html).write_text(report.to_html(), "utf-8")
    if args.groups:
        report.groups().save(args.groups)
    return int(bool(report.findings) if args.strict else not report.ok)
