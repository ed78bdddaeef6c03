"""`gpuce restore`."""

from __future__ import annotations

import os

from gpuce.cli.output import local_time, print_json
from gpuce.cli.parsing import Parser, command
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.units import counted


@command("machine", "put a backup in the place of the store")
def main(parser: Parser, arguments: list[str]) -> int:
    from gpuce.cli.stopped import without_daemon
    from gpuce.daemon.views import timestamp
    from gpuce.queue.restoring import restore

    parser.description = (
        "Put a backup in the place of the store, which is kept. The daemon must be stopped. Running jobs go on.\n"
        "Jobs that waited are held, or are lost if nothing shows whether they have run since."
    )
    parser.examples("gpuce daemon stop; gpuce restore /backups/gpuce.zip; gpuce ls")
    parser.add_argument("file", metavar="FILE", help="from `gpuce backup`")
    parser.add_json()
    parsed = parser.parse(arguments)
    home = Home()
    if home.system and os.geteuid() != 0:
        raise Refused("only root can restore this machine's queue")
    if not os.path.isfile(parsed.file):
        raise Refused(f"there is no file {parsed.file}")
    os.umask(0o066 if home.system else 0o077)
    with without_daemon(home):
        result = restore(home, parsed.file)
    made_at = timestamp(result.made_at)
    if parsed.json:
        print_json(result._asdict() | {"made_at": made_at})
        return 0
    print(f"restored {counted(result.jobs, 'job')} from the backup of {local_time(made_at)}")
    if result.held:
        print(
            f"held {counted(result.held, 'waiting job')}; `gpuce release` lets those start that have not run since"
        )
    if result.lost:
        print(f"lost {counted(result.lost, 'job')} that may have run since; `gpuce retry` runs them")
    if result.kept:
        print(f"what was replaced is kept in {result.kept}")
    if home.system:
        print("`gpuce site init` starts the queue again")
    return 0
