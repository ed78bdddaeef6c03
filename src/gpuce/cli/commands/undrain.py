"""`gpuce undrain`."""

from __future__ import annotations

from gpuce.cli.drains import set_drain
from gpuce.cli.parsing import Parser, command


@command("machine", "put a drained device or target back into service")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce undrain 3")
    parser.set_defaults(reason=None, at=None)
    return set_drain(parser, arguments, "back in service")
