"""The process in which the daemon has the accounts read, which may take seconds.

It reads one request as JSON, and writes lines of JSON: the result or an error, and then each of a report's rows.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import Any, NotRequired, TypedDict

from gpuce.accounting.correcting import correct
from gpuce.accounting.periods import Period, Unit, parse_zone
from gpuce.accounting.report import Report, gather
from gpuce.api.publishing import CorrectionParams
from gpuce.home import Home
from gpuce.model.errors import GpuceError, Refused

LONGEST_SECONDS = 300
_MOST_ROWS = 50_000


class ReportOrder(TypedDict):
    by: list[str]
    period: tuple[float, float]
    unit: Unit | None
    timezone: str | None
    # Whose runs, if not everyone's.
    user: str | None
    subject: str | None


class WorkOrder(TypedDict):
    # The variables that name the state folder.
    home: dict[str, str]
    asked_by: str
    report: NotRequired[ReportOrder]
    correction: NotRequired[CorrectionParams]


def main() -> None:
    # It also ends if the daemon has been killed meanwhile.
    signal.alarm(LONGEST_SECONDS)
    os.nice(10)
    order: WorkOrder = json.load(sys.stdin)
    home = Home(order["home"])
    lines: list[Any]
    try:
        if "correction" in order:
            lines = [{"result": correct(home, order["correction"], order["asked_by"])}]
        else:
            lines = _report(home, order["report"])
    except GpuceError as error:
        lines = [{"error": str(error), "refused": isinstance(error, Refused)}]
    sys.stdout.writelines(json.dumps(line) + "\n" for line in lines)


def _report(home: Home, order: ReportOrder) -> list[Any]:
    period, unit, zone = Period(*order["period"]), order["unit"], parse_zone(order["timezone"])
    report = Report(period, unit, zone, *gather(home, period, unit, zone, order["user"], order["subject"]))
    rows = report.rows(order["by"])
    if len(rows) > _MOST_ROWS:
        raise Refused(
            f"the daemon sends reports of up to {_MOST_ROWS:,} rows; choose a shorter period, or months"
        )
    return [{"result": {"by": order["by"], "total": report.total(), "warnings": report.left_out}}, *rows]
