"""`gpuce top`."""

from __future__ import annotations

import io
import os
import sys

from gpuce.api import calls
from gpuce.cli.parsing import Parser, command
from gpuce.connections.opening import open_connection
from gpuce.model.errors import Refused
from gpuce.system.localtext import for_daemon


@command("jobs", "watch the cards, the queue and a job's log, live", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.description = (
        "Watch the cards, the queue and the chosen job's log, live. The arrows choose a job, Enter opens a\n"
        "sweep, c cancels, h holds, u releases, r retries, l enlarges the log, and q quits."
    )
    parser.examples("gpuce top", "gpuce top --on slurm", "gpuce top --mine")
    parser.add_argument("--on", metavar="TARGET", help="the cards and jobs of one target, or of a,b or all")
    parser.add_argument("--mine", action="store_true", help="only your own jobs; m switches this")
    parsed = parser.parse(arguments)
    # Textual draws on standard error.
    if not all(map(os.isatty, (0, 1, 2))) or os.environ.get("TERM") == "dumb":
        raise Refused("`top` needs a terminal; `gpuce ls`, `gpuce gpus` and `gpuce logs` work anywhere")
    # A wrong address or token is better said on the command line than on an empty screen.
    with open_connection() as connection:
        connection.call(calls.LISTING, {**calls.listing_params(), "limit": 1})
    if isinstance(sys.stderr, io.TextIOWrapper):
        sys.stderr.reconfigure(errors="replace")  # An escape would be wider than what it stands for.

    from gpuce.cli.top.app import TopApp

    app = TopApp(os.environ, for_daemon(parsed.on), parsed.mine)
    if refusal := app.run():
        raise refusal
    return app.return_code or 0
