"""The command line of `hvdlib`."""

import argparse
from collections.abc import Sequence

from hvdlib._cli import info
from hvdlib._savedmodel import command as strip_command


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hvdlib")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "info", help="show versions, backends, GPUs and settings; under a launcher, each rank's GPU"
    )
    strip = commands.add_parser(
        "strip",
        help="copy a SavedModel so that it loads without hvdlib or Horovod",
        description="Copies a SavedModel, replacing each collective op of hvdlib or Horovod by "
        "what it computes in a single process. Refuses if that would change what a serving "
        "signature computes.",
        epilog="Exit status: 1 if it refuses or --check finds collective ops, 2 for other errors.",
    )
    strip.add_argument("source", metavar="SRC", help="the SavedModel, which is never changed")
    strip.add_argument("destination", metavar="DST", nargs="?", help="a new or empty folder")
    strip.add_argument("--check", action="store_true", help="only list the collective ops")
    options = parser.parse_args(arguments)
    if options.command == "info":
        return info.run(parser)
    if options.destination is None and not options.check:
        strip.error("give DST, or --check to list the collective ops only")
    return strip_command.run(options.source, None if options.check else options.destination)
