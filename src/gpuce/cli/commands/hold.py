"""`gpuce hold`."""

from gpuce.cli.controls import control_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "keep waiting jobs from starting", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    return control_jobs(parser, arguments, "hold", done="held", usual_state="waiting")
