"""Draw the very batch that the model gets at a step."""

import argparse

from lightning_data_kit.cli import config
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    config.add_arguments(parser)
    parser.add_argument("--split", choices=SPLITS, default="train", help="(%(default)s)")
    parser.add_argument("--epoch", type=int, default=0, help="(%(default)s)")
    parser.add_argument("--step", type=int, default=0, help="within the epoch (%(default)s)")
    parser.add_argument("-o", "--out", default="preview.png", help="the picture to write (%(default)s)")


def run(args: argparse.Namespace) -> None:
    """Write the picture. Rows and tokens are printed too."""
    try:
        picture = config.datamodule(args).preview(args.split, epoch=args.epoch, step=args.step, path=args.out)
    except IndexError as error:
        raise DataError(str(error)) from None
    print(*filter(None, [picture.info.get("text"), f"Wrote {args.out}"]), sep="\n")
