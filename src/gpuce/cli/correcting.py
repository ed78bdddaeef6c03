"""`gpuce usage correct`."""

from __future__ import annotations

import argparse
import os
import sys
import time

from gpuce.accounting.changes import KEYS
from gpuce.accounting.correcting import correct
from gpuce.accounting.periods import ALWAYS, parse_period
from gpuce.api import calls
from gpuce.api.publishing import AccountedRun, CorrectionParams, CorrectionResult
from gpuce.cli.output import note, print_json, print_table
from gpuce.cli.parsing import Parser
from gpuce.connections.opening import open_connection
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.units import counted, format_duration
from gpuce.model.users import user_name

_HEADER = "ID-ON-TARGET", "TARGET", "USER", "ENDED", "TIME", "GPUS", "VO", "CPU-TIME", "SUBJECT", "NOTE"
# A terminal has room for this many columns. The rest go into one that wraps.
_FITTING = 6


def correct_runs(parser: Parser, arguments: list[str]) -> int:
    parsed = _parse(parser, arguments)
    params, home = _params(parsed), Home()
    # Only root can read the store of a system daemon.
    if home.system and os.geteuid() != 0:
        result = open_connection().call(calls.CORRECT_USAGE, params)
    else:
        result = correct(home, params, user_name(os.getuid()))
    if parsed.json:
        print_json(result)
    else:
        _print(result, listing=params["action"] == "list")
    return 0


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.description = (
        "List the runs that match, or change them. The original is kept, reports count the corrected run,\n"
        "and the next `gpuce apel` publishes it again."
    )
    parser.examples(
        "gpuce usage correct --user alice --since 7d",
        "gpuce usage correct --faulty",
        "gpuce usage correct 4711 --on slurm --set time=2h --set cpu_time= --reason 'as in sacct'",
        "gpuce usage correct 4711 --on slurm --withdraw --reason 'the node was broken'",
    )
    parser.add_argument(
        "ids", nargs="*", metavar="ID", help="a local job's id; or with --on, the batch system's"
    )
    parser.add_argument("--user", metavar="NAME", help="only this user's runs")
    parser.add_argument("--vo", metavar="NAME", help="only this VO's")
    parser.add_argument("--on", metavar="TARGET", help="only on this target")
    parser.add_period()
    only = parser.add_mutually_exclusive_group()
    for name, which in ("faulty", "whose figures cannot be true"), ("corrected", "that were changed before"):
        only.add_argument(
            f"--{name}", dest="only", action="store_const", const=name, help=f"only runs {which}"
        )
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--set", action="append", metavar="KEY=VALUE", help=", ".join(KEYS))
    for name, does in {
        "withdraw": "count them nowhere",
        "restore": "go back to the originals",
        "verify_subject": "vouch for their subjects, so that those are published",
    }.items():
        flag = "--" + name.replace("_", "-")
        actions.add_argument(flag, dest="action", action="store_const", const=name, help=does)
    parser.add_argument("--reason", default="", metavar="TEXT", help="kept with the change")
    parser.add_argument("--all", action="store_true", help="change all that match, if there are several")
    parser.add_json()
    return parser.parse(arguments)


def _params(parsed: argparse.Namespace) -> CorrectionParams:
    since, until = period = parse_period(parsed.since, parsed.until, parsed.month, None)
    if period == ALWAYS and not any([parsed.ids, parsed.user, parsed.vo, parsed.on, parsed.only]):
        raise Refused("which runs? Give their ids, or --user, --vo, --on, a period, --faulty or --corrected")
    for word in parsed.set or ():
        if "=" not in word:
            raise Refused(f"--set: write {word[:60]!r} as KEY=VALUE")
    return {
        "runs": {
            "ids": parsed.ids,
            "user": parsed.user,
            "vo": parsed.vo,
            "target": parsed.on,
            "since": since,
            "until": until,
            "only": parsed.only,
        },
        "action": "set" if parsed.set else parsed.action or "list",
        "values": dict(word.split("=", 1) for word in parsed.set or ()),
        "reason": parsed.reason,
        "several": parsed.all,
    }


def _print(result: CorrectionResult, listing: bool) -> None:
    if not result["found"]:
        print("no run matches")
        return
    rows = list(map(_row, result["runs"]))
    if sys.stdout.isatty():
        print_table([*_HEADER[:_FITTING], "DETAILS"], list(map(_folded, rows)))
    else:
        print_table(_HEADER, rows)
    if result["found"] > len(result["runs"]):
        note(f"these are the first {len(result['runs']):,} of {result['found']:,}")
    if not listing:
        note(f"changed {counted(result['changed'], 'run')}")


def _row(entry: AccountedRun) -> list[object]:
    run = entry["run"]
    started, ended = run["started_at"], run["ended_at"]
    lasted = ended - started if isinstance(started, float) and isinstance(ended, float) else None
    if isinstance(ended, float) and ALWAYS.since <= ended < ALWAYS.until:
        ended = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(ended))
    notes = [entry["fault"]] if entry["fault"] else []
    for last in entry["corrections"][-1:]:
        notes.append(f"{'withdrawn' if last['withdrawn'] else 'corrected'} by {last['by']}: {last['reason']}")
    return [
        *(run["id"], run["target"], run["user"], ended, _duration(lasted)),
        f"{run['gpus']:g}" if isinstance(run["gpus"], float) else run["gpus"],
        run["vo"],
        _duration(run["cpu_seconds"]),
        run["subject"] and run["subject"] + ("" if run["subject_verified"] else " (unverified)"),
        "; ".join(notes),
    ]


def _folded(row: list[object]) -> list[object]:
    rest = zip(("VO ", "CPU time ", "subject ", ""), row[_FITTING:], strict=True)
    return [*row[:_FITTING], "; ".join(f"{label}{cell}" for label, cell in rest if cell not in (None, ""))]


def _duration(seconds: float | str | None) -> object:
    return format_duration(seconds) if isinstance(seconds, float) and 0 <= seconds < 1e15 else seconds
