"""`gpuce drain`."""

from __future__ import annotations

from gpuce.cli.drains import set_drain
from gpuce.cli.parsing import Parser, command


@command("machine", "take a device or a target out of service")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = "Start no more jobs on a device or a target. Running jobs go on."
    parser.examples('gpuce drain 3 --reason "fan is failing"', "gpuce drain local --at 2027-01-15T08:00")
    parser.add_argument(
        "--reason", metavar="TEXT", default="no reason was given", help="shown by gpus and why"
    )
    parser.add_argument(
        "--at",
        metavar="TIME",
        help="be idle by then, as 18:00, a date or 2h; jobs whose --time ends sooner still start",
    )
    return set_drain(parser, arguments, "drained")
