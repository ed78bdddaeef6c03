"""`gpuce blahp`."""

from __future__ import annotations

import os
import sys

from gpuce.cli.parsing import Parser, command
from gpuce.grid.requests import BlahCommands
from gpuce.grid.server import BlahServer


@command("site", "serve the BLAH protocol on standard input and output")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("printf 'COMMANDS\\nQUIT\\n' | gpuce blahp")
    parser.parse(arguments)
    BlahServer(BlahCommands(os.environ), sys.stdout.buffer).serve(sys.stdin.buffer)
    return 0
