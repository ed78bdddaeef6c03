"""`gpuce retry`."""

from gpuce.cli.changing import change_jobs
from gpuce.cli.parsing import Parser, command


@command("controls", "queue unsuccessful jobs again, with the same ids and any changes", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples("gpuce retry 12 15-20", "gpuce retry sweep:12 --gpu-mem 40G", "gpuce retry --name train")
    return change_jobs(parser, arguments, "retry", done="requeued")
