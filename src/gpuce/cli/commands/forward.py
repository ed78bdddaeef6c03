"""`gpuce forward`."""

from __future__ import annotations

import sys

from gpuce.cli.jobtext import state_in_words
from gpuce.cli.output import note, print_json
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection
from gpuce.model.errors import Refused


@command("jobs", "bring a job's port to this machine", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Bring a job's $GPUCE_PORT to this machine's loopback, for your own programs only, and print its\n"
        "address. The job's server must listen on that port. Waits for the job to start, and goes on until\n"
        "it has ended."
    )
    parser.examples("gpuce forward 12", "gpuce forward 12 --port 8888")
    parser.add_argument("id", metavar="ID", help="one of your jobs")
    parser.add_argument(
        "--port", metavar="N", help="the port here; default: the job's own number, if it is free"
    )
    parser.add_json()
    parsed = parser.parse(arguments)
    if parsed.port is not None and not (parsed.port.isdecimal() and float(parsed.port) <= 65535):
        raise Refused(
            f"--port takes this machine's port, up to 65535 or 0 for any that is free, not {parsed.port}; "
            "the job's is always its $GPUCE_PORT"
        )

    from gpuce.cli.forwarding import Forwarder
    from gpuce.cli.visiting import Visitor

    def announce(port: int, jobs_port: int) -> None:
        url = f"http://127.0.0.1:{port}/"
        if parsed.json:
            print_json({"id": visitor.job["id"], "url": url, "port": port, "job_port": jobs_port})
        else:
            print(url)
        sys.stdout.flush()

    visitor = Visitor(open_connection(), parsed.id)
    has_run = Forwarder(visitor, None if parsed.port is None else int(parsed.port), announce).until_the_end()
    note(state_in_words(visitor.job))
    return 0 if has_run else 1
