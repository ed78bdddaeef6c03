"""`gpuce ls`."""

from __future__ import annotations

import argparse
import json
import sys
import time

from gpuce.api import calls
from gpuce.api.calls import JobFilter
from gpuce.api.types import JobView
from gpuce.cli.jobtext import elapsed, in_order, print_all_json, print_json_lines
from gpuce.cli.output import note, print_json, print_table, tally
from gpuce.cli.parsing import Parser, command, selection
from gpuce.cli.rowtext import pairs, place_of
from gpuce.connections.base import Connection
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_connection
from gpuce.model.errors import NotFound, Refused
from gpuce.model.ordering import Ordering, flattened
from gpuce.model.units import counted, format_duration
from gpuce.system.localtext import for_daemon

_HEADER = "ID", "NAME", "STATE", "ON", "GPUS", "TIME", "NOTE"
_LONGEST_NOTE = 2000
# With no change, a watched screen is drawn again this often, since its times go on.
_REDRAW_SECONDS = 2


@command("jobs", "list jobs", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    parser.examples(
        "gpuce ls",
        "gpuce ls --watch",
        "gpuce ls --state failed",
        "gpuce ls sweep:12 --sort -accuracy",
        "gpuce ls sweep:12 --csv > results.csv",
    )
    parser.add_selection("every stored job, not just the unfinished and the latest")
    parser.add_argument("--on", metavar="TARGET", help="only the jobs of this target, or of a,b")
    parser.add_argument("--sort", metavar="KEY", help="by a parameter or a key of the result; -KEY descends")
    parser.add_argument("--watch", "-w", action="store_true", help="refresh as jobs change, until Ctrl-C")
    parser.add_argument(
        "--csv", action="store_true", help="print CSV, with parameters and results as columns"
    )
    parser.add_json()
    parsed = parser.parse(_with_sort_joined(arguments))
    if parsed.csv and (parsed.json or parsed.watch):
        raise Refused(f"--csv cannot go with {'--json' if parsed.json else '--watch'}")
    chosen: JobFilter = {**selection(parsed, required=False), "target": parsed.on}
    ls = _Ls(open_connection(), chosen, parsed)
    if parsed.watch:
        ls.watch()
    else:
        ls.show()
        ls.mention_outsiders()
    return 0


def _with_sort_joined(arguments: list[str]) -> list[str]:
    """argparse would take the `-acc` of `--sort -acc` for options."""
    joined: list[str] = []
    for word in arguments:
        if joined[-1:] == ["--sort"] and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


class _Ls:
    """What only a terminal or a spreadsheet needs is imported late, to keep the plain command quick."""

    def __init__(self, connection: Connection, chosen: JobFilter, parsed: argparse.Namespace) -> None:
        self._connection, self._chosen = connection, chosen
        self._json, self._csv, self._sort = parsed.json, parsed.csv, for_daemon(parsed.sort)
        if self._sort is not None:
            Ordering(self._sort)  # It refuses an empty key.
        self._is_plain = not (parsed.all or self._sort) and chosen == calls.job_filter()
        self._is_shared = isinstance(connection, SocketConnection) and connection.home.system
        self._is_for_people = sys.stdout.isatty() and not (self._json or self._csv)

    def show(self) -> None:
        if self._csv:
            self._print_csv()
        elif self._json:
            self._print_json(self._sort)
        elif not (self._is_for_people and self._print_for_people()):
            self._print_for_scripts(self._sort)

    def watch(self) -> None:
        cursor, timeout = None, _REDRAW_SECONDS if self._is_for_people else calls.LONGEST_WAIT
        while True:
            waiting = calls.listing_params()
            waiting.update({"limit": 1, "cursor": cursor, "timeout": timeout})
            cursor = self._connection.call(calls.LISTING, waiting)["cursor"]
            if self._is_for_people:
                self._redraw()
            else:
                self._print_again()
            sys.stdout.flush()

    def mention_outsiders(self) -> None:
        if self._is_shared and not (self._json or self._csv):
            listing = self._connection.call(calls.LISTING, {**calls.listing_params(), "limit": 1})
            for user, count in listing["gpus_outside"].items():
                note(f"{user} holds {counted(count, 'GPU')} outside this queue")

    def _redraw(self) -> None:
        from gpuce.cli.overview import Overview
        from gpuce.cli.terminal import CLEAR_SCREEN

        lines = Overview(self._connection, self._chosen, self._sort, self._is_shared).screenful()
        print(CLEAR_SCREEN + time.strftime("%H:%M:%S"), *(lines or [self._nothing()]), sep="\n")

    def _print_again(self) -> None:
        """The first result that is to be sorted by may be still to come."""
        show = self._print_json if self._json else self._print_for_scripts
        try:
            show(self._sort)
        except Refused as error:
            show(None)
            note(str(error))

    def _print_for_people(self) -> bool:
        """False if the service is too old to have listings."""
        from gpuce.cli.overview import Overview

        overview = Overview(self._connection, self._chosen, self._sort, self._is_shared)
        try:
            lines = overview.latest() if self._is_plain else overview.whole()
        except NotFound:
            return False  # If it is a job that is not found, the next call says so again.
        print("\n".join(lines or [self._nothing()]))
        return True

    def _print_csv(self) -> None:
        from gpuce.cli.jobvalues import print_csv
        from gpuce.cli.overview import every_page, sorted_rows

        pages = every_page(self._connection, {**calls.listing_params(self._chosen), "flat": True})
        print_csv(sorted_rows((row for page in pages for row in page["rows"]), self._sort))

    def _print_json(self, sort: str | None) -> None:
        if self._is_plain:
            recent = self._connection.call(calls.RECENT, {})
            print_json(list(self._connection.with_tails(recent["jobs"])))
            if recent["others"]:
                note(f"not shown: {_more(recent['others'])}")
        elif sort:
            jobs = self._connection.every_job(self._chosen)
            print_json_lines(
                in_order(sort, ((job, json.dumps(job)) for job in self._connection.with_tails(jobs)))
            )
        else:
            print_all_json(self._connection, self._chosen)

    def _print_for_scripts(self, sort: str | None) -> None:
        """They count on these columns, and on a row for each job."""
        others: dict[str, int] = {}
        if self._is_plain:
            recent = self._connection.call(calls.RECENT, {})
            rows, others = list(map(_row, recent["jobs"])), recent["others"]
        else:
            jobs = self._connection.every_job(self._chosen)
            rows = in_order(sort, ((job, _row(job)) for job in jobs)) if sort else list(map(_row, jobs))
        if rows:
            print_table(_HEADER, rows, state_column=2)
        if others:
            print(f"{'and' if rows else 'not shown:'} {_more(others)}")
        elif not rows:
            print(self._nothing())

    def _nothing(self) -> str:
        # So that a mistyped name catches the eye.
        where = f" on {self._chosen['target']}" if self._is_for_people and self._chosen["target"] else ""
        return ("no pretend jobs" if self._connection.pretend else "no jobs") + where


def _more(others: dict[str, int]) -> str:
    return f"{tally(others)}; `gpuce ls --all` lists every job"


def _row(job: JobView) -> list[object]:
    indices = [str(gpu["index"]) for gpu in job["gpus"] if gpu["index"] is not None]
    gpus, nodes, seconds = job["request"]["gpus"], job["request"]["nodes"], elapsed(job)
    values = pairs(job["params"]), pairs(flattened(job.get("result")))
    remark = "; ".join(filter(None, (*values, job["reason"], "has warnings" if job["warnings"] else "")))
    return [
        job["id"],
        job["name"][:60],
        job["state"] + (" (stale)" if job["stale"] else ""),
        place_of(job),
        "#" + ",".join(indices) if indices and nodes == 1 else gpus * nodes,
        None if seconds is None else format_duration(seconds),
        remark[:_LONGEST_NOTE] + "..." * (len(remark) > _LONGEST_NOTE),
    ]
