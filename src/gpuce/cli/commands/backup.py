"""`gpuce backup`."""

from __future__ import annotations

import os

from gpuce.cli.output import print_json
from gpuce.cli.parsing import Parser, command
from gpuce.connections.starting import locate
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.units import counted, format_size


@command("machine", "copy the queue and its accounts into one file")
def main(parser: Parser, arguments: list[str]) -> int:
    from gpuce.queue.backup import make_backup

    parser.description = (
        "Copy the store, the accounts and the audit log into one file, while the queue goes on. Logs are left out.\n"
        "The file holds jobs' variables, so only you can read it."
    )
    parser.examples("gpuce backup /backups/gpuce.zip")
    parser.add_argument("file", metavar="FILE", help="an earlier backup there is replaced")
    parser.add_json()
    parsed = parser.parse(arguments)
    home = Home()
    if home.system and os.geteuid() != 0:
        raise Refused("only root can back up this machine's queue")
    locate(home)
    jobs, size = make_backup(home, parsed.file).jobs, os.path.getsize(parsed.file)
    if parsed.json:
        print_json({"file": os.path.abspath(parsed.file), "jobs": jobs, "size": size})
    else:
        print(f"saved {counted(jobs, 'job')} and the accounts in {parsed.file} ({format_size(size)})")
    return 0
