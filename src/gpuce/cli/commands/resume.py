"""`gpuce resume`."""

from gpuce.cli.controls import control_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "let suspended jobs go on", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    return control_jobs(parser, arguments, "resume", done="resumed", usual_state="suspended")
