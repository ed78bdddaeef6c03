"""`gpuce retry`."""

from gpuce.cli.controls import control_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "queue unsuccessful jobs again, under the same ids", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    return control_jobs(parser, arguments, "retry", done="requeued", usual_state="failed")
