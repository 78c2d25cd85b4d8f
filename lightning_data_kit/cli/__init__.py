"""The ``ldk`` command. Each subcommand is a module with a docstring, ``add_arguments(parser)`` and ``run(args)``."""

import argparse
import logging
import sys
from collections.abc import Sequence

from lightning_data_kit.cli import bench, cache, check, config, index, preview, shard
from lightning_data_kit.engine.wording import printable_lines
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import log
from lightning_data_kit.vision.transforms.albumentations import turn_off_update_check

_COMMANDS = {"check": check, "preview": preview, "bench": bench, "cache": cache, "shard": shard, "index": index}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status."""
    turn_off_update_check()
    parser = argparse.ArgumentParser("ldk", description="Prepare and inspect data for lightning_data_kit.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(list(config.with_data_flags_gathered(sys.argv[1:] if argv is None else argv)))
    log.addFilter(_made_printable)
    try:
        return _COMMANDS[args.command].run(args) or 0
    except (DataError, OSError) as error:
        print(printable_lines(f"ldk {args.command}: {error}"), file=sys.stderr)
        return 1
    finally:
        log.removeFilter(_made_printable)


def _made_printable(record: logging.LogRecord) -> bool:
    """Keep the names and labels in a set-up summary from steering the terminal."""
    record.msg, record.args = printable_lines(record.getMessage()), ()
    return True
