"""The handlers for usage reports and corrections, for callers who cannot read the stores themselves."""

from __future__ import annotations

import asyncio
import json
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress
from typing import Any, cast
from weakref import WeakValueDictionary

from gpuce.accounting import worker
from gpuce.accounting.periods import Unit, parse_period, parse_zone
from gpuce.accounting.worker import ReportOrder, WorkOrder
from gpuce.api import calls
from gpuce.api.calls import UsageParams
from gpuce.api.publishing import CorrectionParams, CorrectionResult
from gpuce.api.types import UsageReport
from gpuce.daemon.access import Caller
from gpuce.daemon.binding import Binding, bind
from gpuce.model.errors import GpuceError, Refused
from gpuce.store.accounts.records import UsageGroup
from gpuce.system.interpreter import missing_installation, python_command
from gpuce.system.slices import in_slices
from gpuce.targets.target import Site


class UsageHandlers:
    """A thread would share the interpreter with the loop, so each request gets a process. A user has one at a time."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    def bindings(self) -> list[Binding]:
        return [bind(calls.USAGE, self.usage), bind(calls.CORRECT_USAGE, self.correct)]

    async def usage(self, caller: Caller, params: UsageParams) -> UsageReport:
        """Only an administrator gets other users'. A subject gets its own, whoever else has had its account."""
        by = list(dict.fromkeys(",".join(params["by"]).replace(",", " ").split())) or ["user"]
        unit, zone = _unit_of(by), parse_zone(params["timezone"])
        period = parse_period(params["since"], params["until"], params["month"], zone)
        report: ReportOrder = {
            "by": by,
            "period": period,
            "unit": unit,
            "timezone": params["timezone"],
            "user": None if caller.admin else caller.principal.user,
            "subject": caller.principal.subject,
        }
        result, rows = await self._work(caller, {**self._order(caller), "report": report})
        since, until = period.ends_in_utc()
        return {
            "by": by,
            "rows": rows,
            "total": result["total"],
            "warnings": result["warnings"],
            "since": since,
            "until": until,
            "pretend": self._site.home.pretend,
        }

    async def correct(self, caller: Caller, params: CorrectionParams) -> CorrectionResult:
        caller.must_be_admin("correct the accounts")
        result, _ = await self._work(caller, {**self._order(caller), "correction": params})
        return cast(CorrectionResult, result)

    def _order(self, caller: Caller) -> WorkOrder:
        home = self._site.home
        variables = {"GPUCE_SYSTEM" if home.system else "GPUCE_HOME": home.base}
        return {"home": variables | {"GPUCE_PRETEND": "1" * home.pretend}, "asked_by": caller.principal.user}

    async def _work(self, caller: Caller, order: WorkOrder) -> tuple[Any, list[Any]]:
        """The process has the daemon's rights, since the stores are its own files and no path is the caller's."""
        if missing := missing_installation():
            raise GpuceError(missing)
        async with self._turns.setdefault(caller.principal.uid, asyncio.Lock()):
            await self._site.queue.durable()
            command = python_command(worker.__name__)
            process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, cwd="/")
            try:
                output, _ = await process.communicate(json.dumps(order).encode())
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
            if process.returncode == -signal.SIGALRM:
                raise GpuceError(f"reading the accounts took over {worker.LONGEST_SECONDS} s; ask for less")
            if process.returncode:
                raise GpuceError(f"the accounts could not be read; the details are in {self._site.home.log}")
            head, *rows = [json.loads(line) async for line in in_slices(output.splitlines())]
        if "error" in head:
            raise (Refused if head["refused"] else GpuceError)(head["error"])
        return head["result"], rows


def _unit_of(by: list[str]) -> Unit | None:
    match [name for name in by if name not in UsageGroup._fields]:
        case []:
            return None
        case ["month"]:
            return "month"
        case ["day"]:
            return "day"
    raise Refused(f"by: choose from {', '.join(UsageGroup._fields)}, and one of month and day")
