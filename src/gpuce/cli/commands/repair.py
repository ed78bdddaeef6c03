"""`gpuce repair`."""

from __future__ import annotations

import os

from gpuce.cli.output import print_json
from gpuce.cli.parsing import Parser, command
from gpuce.cli.stopped import without_daemon
from gpuce.connections.starting import locate
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.units import counted
from gpuce.store import repair as repairs


@command("machine", "save what can be saved of a damaged store")
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Make a new store from what can be read of a damaged one, which is kept. Running jobs go on.\n"
        "Waiting jobs are held, for you to check and release. A sound store is left alone."
    )
    parser.examples("gpuce daemon stop; gpuce repair; gpuce ls --all; gpuce release --all")
    parser.add_json()
    parsed = parser.parse(arguments)
    home = Home()
    if home.system and os.geteuid() != 0:
        raise Refused("only root can repair the store of this machine's queue")
    result = None
    locate(home)
    if os.path.exists(home.store):
        with without_daemon(home):
            result = repairs.repair(home)
    if parsed.json:
        print_json(result and result._asdict())
    elif result is None:
        print("the store is sound")
    else:
        print(f"saved {counted(result.jobs, 'job')}")
        if result.missing:
            print(f"{result.missing:,} could not be read, or had been purged")
            print("the next command brings back those that their files describe; `gpuce ls --all` shows them")
        if result.held:
            print(f"held {counted(result.held, 'waiting job')}; `gpuce release --all` lets them start")
        print(f"the damaged store is kept as {result.kept}")
    return 0
