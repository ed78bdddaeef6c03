"""`gpuce update`."""

from gpuce.cli.changing import change_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "change the options of waiting jobs, or a running job's time limit", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        "gpuce update 12 --time 2d",
        "gpuce update sweep:12 --max-running 8",
        "gpuce update 12 --unset gpu-model",
    )
    return change_jobs(parser, arguments, "update", done="updated")
