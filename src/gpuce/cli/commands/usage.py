"""`gpuce usage`."""

from __future__ import annotations

import argparse
import os
import sys
from datetime import tzinfo
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from gpuce.accounting.page import render_page
from gpuce.accounting.periods import Period, Unit, parse_period, parse_zone
from gpuce.accounting.report import Part, Report, gather
from gpuce.accounting.tables import figure_cells, titles_for, write_csv
from gpuce.api import calls
from gpuce.api.types import UsageReport
from gpuce.cli.correcting import correct_runs
from gpuce.cli.importing import import_logs
from gpuce.cli.output import note, print_json, print_table
from gpuce.cli.parsing import Parser, command
from gpuce.connections.base import Connection
from gpuce.connections.opening import open_connection
from gpuce.home import Home
from gpuce.model.device import model_matches
from gpuce.model.errors import GpuceError, Refused, suggestion
from gpuce.store.accounts.records import UsageGroup

_BY = (*UsageGroup._fields, "month", "day")
# A page that covers no more months than this has a bar for each day.
_MONTHS_BY_DAY = 3
SUBCOMMANDS = {
    "import": (import_logs, "read a batch system's own accounting logs"),
    "correct": (correct_runs, "find runs in the accounts, and correct or withdraw them"),
}


class _Scope(NamedTuple):
    """What a report covers, in the words of whoever has made it."""

    since: str | None
    until: str | None
    pretend: bool


@command("machine", "report GPU-hours held, used and wasted", remote=True)
def main(parser: Parser, arguments: list[str]) -> int:
    if (place := _place_of_subcommand(arguments)) is not None:
        word = arguments[place]
        if os.environ.get("GPUCE_SERVER"):
            raise Refused(f"`usage {word}` works only on the server's own machine; leave out --server")
        function, summary = SUBCOMMANDS[word]
        return function(Parser(f"usage {word}", summary), arguments[:place] + arguments[place + 1 :])
    parsed = _parse(parser, arguments)
    by, zone = _columns(parsed.by), parse_zone(parsed.timezone)
    period = parse_period(parsed.since, parsed.until, parsed.month, zone)
    report_by = partial(_report, period, zone, parsed)
    report, scope = report_by("day" if "day" in by else "month" if "month" in by or parsed.html else None)
    for complaint in report.left_out:
        note(f"warning: {complaint}")
    if parsed.html:
        brief = report.unit == "month" and "month" not in by and len(report.rows(["month"])) <= _MONTHS_BY_DAY
        _write_page(report_by("day")[0] if brief else report, parsed, scope.pretend)
    elif parsed.csv:
        write_csv(by, report.rows(by), sys.stdout)
    elif parsed.json:
        found = {"rows": report.rows(by), "total": report.total(), "warnings": report.left_out}
        print_json({"since": scope.since, "until": scope.until, "by": by, "pretend": scope.pretend, **found})
    else:
        _print_report(report, by)
        if scope.pretend:
            note("these are pretend GPUs")
    return 0


def _place_of_subcommand(arguments: list[str]) -> int | None:
    """Options may come before it. After one that takes a value, the word is that value."""
    for place, (before, word) in enumerate(pairwise(["", *arguments])):
        is_value = before.startswith("--") and "=" not in before and before not in ("--json", "--csv")
        if word in SUBCOMMANDS and not is_value:
            return place
    return None


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.usage = (
        "%(prog)s [options]\n       %(prog)s import FILE...\n       %(prog)s correct [ID...] [options]"
    )
    parser.examples(
        "gpuce usage --since 30d",
        "gpuce usage --by month,vo --csv",
        "gpuce usage --month 2027-01 --html january.html",
        "gpuce usage import /var/log/slurm/jobcomp.txt",
    )
    parser.add_argument(
        "--by", action="append", metavar="WHAT", help=f"any of {', '.join(_BY)}, with commas (default: user)"
    )
    parser.add_period()
    parser.add_argument(
        "--timezone",
        metavar="ZONE",
        help="of dates, days and months (default: this machine's, or the server's)",
    )
    parser.add_argument("--user", metavar="NAME", help="only this user's jobs")
    parser.add_argument("--vo", metavar="NAME", help="only this VO's")
    parser.add_argument("--gpu-model", metavar="M", help="only on this model")
    parser.add_argument("--on", metavar="TARGET", help="only on this target, or on a,b")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON")
    forms.add_argument("--csv", action="store_true", help="print CSV")
    forms.add_argument(
        "--html",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write a page with charts (default: standard output)",
    )
    return parser.parse(arguments)


def _columns(words: list[str] | None) -> list[str]:
    by = list(dict.fromkeys(",".join(words or []).lower().replace(",", " ").split())) or ["user"]
    for name in by:
        if name not in _BY:
            raise Refused(
                f"--by: unknown {name[:60]!r}{suggestion(name, _BY) or '; choose from ' + ', '.join(_BY)}"
            )
    if "month" in by and "day" in by:
        raise Refused("--by: choose month or day, not both")
    return by


def _report(
    period: Period, zone: tzinfo | None, parsed: argparse.Namespace, unit: Unit | None
) -> tuple[Report, _Scope]:
    home, connection = Home(), open_connection()
    scope = _Scope(*period.ends_in_utc(), connection.pretend)
    # Only root can read the store of a system daemon.
    if connection.url or (home.system and os.geteuid() != 0):
        answer = _ask(connection, parsed, unit)
        parts, left_out = _parts_of(answer, unit), answer["warnings"]
        if "pretend" in answer:
            scope = _Scope(answer["since"], answer["until"], answer["pretend"])
    else:
        parts, left_out = gather(home, period, unit, zone, parsed.user)
    wanted = cache(partial(_is_wanted, parsed))
    return Report(period, unit, zone, [part for part in parts if wanted(*part[0][:-1])], left_out), scope


def _ask(connection: Connection, parsed: argparse.Namespace, unit: Unit | None) -> UsageReport:
    """The dates go as they were typed, since the site's zone says where its days begin."""
    return connection.call(
        calls.USAGE,
        {
            "by": [*UsageGroup._fields, unit] if unit else list(UsageGroup._fields),
            "since": parsed.since,
            "until": parsed.until,
            "month": parsed.month,
            "timezone": parsed.timezone,
        },
    )


def _parts_of(report: UsageReport, unit: Unit | None) -> list[Part]:
    """The finest rows of the daemon's report, turned back into the sums that they were made from."""
    parts: list[Part] = []
    for row in report["rows"]:
        used, wasted = row["used_gpu_hours"] or 0, row["wasted_gpu_hours"] or 0
        joules = row["energy_kwh"] and row["energy_kwh"] * 3.6e6
        names = row["user"], row["vo"], row["model"], row["target"], row[unit] if unit else ""
        hours = row["gpu_hours"], used + wasted, used, row.get("idle_gpu_hours", 0)
        parts.append((names, (row["jobs"], *(3600 * each for each in hours), joules)))
    return parts


def _is_wanted(parsed: argparse.Namespace, user: str, vo: str | None, model: str | None, target: str) -> bool:
    return (
        parsed.user in (None, user)
        and parsed.vo in (None, vo)
        and (parsed.on in (None, "all") or target in parsed.on.split(","))
        and model_matches(parsed.gpu_model, model)
    )


def _print_report(report: Report, by: list[str]) -> None:
    rows, total = report.rows(by), report.total()
    if not rows:
        print("no usage to report; a job counts once it has ended")
        return
    if len(rows) > 1:
        rows.append({**dict.fromkeys(by, ""), by[0]: "total", **total})
    titles = titles_for(total)
    figures = [[title.upper() for title in titles.values()], *(figure_cells(row, total) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*figures, strict=True)]
    header, *cells = (
        [cell.rjust(width) for cell, width in zip(line, widths, strict=True)] for line in figures
    )
    print_table(
        [*map(str.upper, by), *header],
        [[*(row[name] for name in by), *line] for row, line in zip(rows, cells, strict=True)],
    )


def _write_page(report: Report, parsed: argparse.Namespace, pretend: bool) -> None:
    chosen = {"user": parsed.user, "VO": parsed.vo, "model": parsed.gpu_model, "target": parsed.on}
    notes = [f"{name} {value}" for name, value in chosen.items() if value is not None]
    title = "Usage of pretend GPUs" if pretend else "GPU usage"
    page = render_page(report, title, notes + report.left_out).encode(errors="backslashreplace")
    if parsed.html == "-":
        sys.stdout.buffer.write(page)
        return
    try:
        with open(parsed.html, "wb") as file:
            file.write(page)
    except OSError as error:
        raise GpuceError(f"cannot write {parsed.html}: {error.strerror}; name another file") from None
