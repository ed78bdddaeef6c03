"""`gpuce suspend`."""

from gpuce.cli.controls import control_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "pause running jobs; they keep their GPUs", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    return control_jobs(parser, arguments, "suspend", done="suspended", usual_state="running")
