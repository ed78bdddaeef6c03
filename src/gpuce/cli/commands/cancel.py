"""`gpuce cancel`."""

from gpuce.cli.controls import control_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "stop jobs, or take them out of the queue", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    return control_jobs(parser, arguments, "cancel", done="cancelled", usual_state="waiting")
