"""`gpuce drain`."""

from __future__ import annotations

from gpuce.cli.drains import set_drain
from gpuce.cli.parsing import Parser, command


@command("machine", "take a device or a target out of service")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Start no more of your jobs on a device or a target. Running jobs go on."
    parser.examples('gpuce drain 3 --reason "fan is failing"', "gpuce drain local")
    parser.add_argument(
        "--reason", metavar="TEXT", default="no reason was given", help="shown by gpus and why"
    )
    return set_drain(parser, arguments, "drained")
