"""`gpuce release`."""

from gpuce.cli.controls import control_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "let held jobs start", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    return control_jobs(parser, arguments, "release", done="released", usual_state="held")
