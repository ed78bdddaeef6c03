"""The handler for usage reports, for callers who cannot read the stores themselves."""

from __future__ import annotations

import asyncio
import os
from typing import cast

from gpuce.accounting.periods import Unit, parse_period, parse_zone
from gpuce.accounting.report import Report, gather
from gpuce.api import calls
from gpuce.api.calls import UsageParams
from gpuce.api.types import UsageFigures, UsageReport, UsageRow
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.model.errors import Refused
from gpuce.store.accounts.records import UsageGroup
from gpuce.system import owners
from gpuce.targets.target import Site


class UsageHandlers:
    def __init__(self, site: Site) -> None:
        self._site = site

    def bindings(self) -> list[Binding]:
        return [bind(calls.USAGE, self.usage)]

    async def usage(self, caller: Caller, params: UsageParams) -> UsageReport:
        """Only an administrator gets other users'. A subject sees its account's use only for its own VO."""
        by = list(dict.fromkeys(",".join(params["by"]).replace(",", " ").split())) or ["user"]
        unit, zone = _unit_of(by), parse_zone(params["timezone"])
        period = parse_period(params["since"], params["until"], params["month"], zone)
        owner = caller.principal
        user = None if caller.admin else owner.user
        await self._site.queue.durable()

        def report() -> UsageReport:
            parts, left_out = gather(self._site.home, period, unit, zone, user)
            parts = [
                part for part in parts if owner.subject is None or UsageGroup(*part[0][:-1]).vo == owner.vo
            ]
            summed = Report(period, unit, zone, parts, left_out)
            rows, total = cast(list[UsageRow], summed.rows(by)), cast(UsageFigures, summed.total())
            return {"by": by, "rows": rows, "total": total, "warnings": left_out}

        # The stores are the daemon's own files, and no path comes from the caller.
        with owners.on_behalf_of(os.geteuid()):
            return await asyncio.to_thread(report)


def _unit_of(by: list[str]) -> Unit | None:
    match [name for name in by if name not in UsageGroup._fields]:
        case []:
            return None
        case ["month"]:
            return "month"
        case ["day"]:
            return "day"
    raise Refused(f"by: choose from {', '.join(UsageGroup._fields)}, and one of month and day")
