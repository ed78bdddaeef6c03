"""`gpuce-blahp`, for grid clients that take a program's path and no arguments."""

import sys

from gpuce.cli import main


def blahp_main() -> int:
    return main(["blahp", *sys.argv[1:]])
