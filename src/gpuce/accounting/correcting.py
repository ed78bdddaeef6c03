"""Finding runs in the accounts for an administrator, and correcting them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from math import isfinite

from gpuce.accounting.changes import Change, parse_change
from gpuce.accounting.complaints import name_of
from gpuce.accounting.periods import ALWAYS
from gpuce.api.publishing import AccountedRun, CorrectionParams, CorrectionResult, RunFilter, RunView
from gpuce.home import Home
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.corrections import Corrected, Correction, correcting, read_corrections
from gpuce.store.accounts.records import UsageRecords
from gpuce.store.accounts.sources import faults_among, visit_sources

_MOST_SHOWN = 200
_MOST_CHANGED = 100_000
_LONGEST_REASON = 1000


def correct(home: Home, params: CorrectionParams, by: str) -> CorrectionResult:
    if params["action"] == "list":
        count, entries = _find(home, params["runs"], _MOST_SHOWN)
        return {"found": count, "changed": 0, "runs": list(map(_view, entries))}
    reason = params["reason"].strip()
    if not 0 < len(reason) <= _LONGEST_REASON:
        raise Refused(f"say why with --reason, in up to {_LONGEST_REASON:,} characters")
    change = parse_change(params["values"]) if params["action"] == "set" else None
    with correcting(home) as add:
        count, entries = _find(home, params["runs"], _MOST_CHANGED)
        _check_ids(params["runs"], entries)
        _check_count(count, params["several"])
        if change and all(entry.withdrawn for entry in entries):
            raise Refused("a run that is withdrawn cannot be changed; bring it back with --restore first")
        made = []
        for entry in entries:
            run, withdrawn = _corrected(entry, params["action"], change)
            if change and run.ended_at != entry.run.ended_at:
                _check_end(run)
            if (run, withdrawn) != (entry.run, entry.withdrawn):
                entry.corrections.append(Correction(time.time(), by, reason, withdrawn, run))
                made.append(entry)
        for run, fault in faults_among(entry.run for entry in made if change):
            raise Refused(f"nothing was changed, since {name_of(run)} would be wrong: {fault}")
        for entry in made:
            add(entry.original, entry.corrections[-1])
    return {"found": count, "changed": len(made), "runs": list(map(_view, entries[:_MOST_SHOWN]))}


def _check_ids(chosen: RunFilter, entries: list[Corrected]) -> None:
    """A batch system numbers jobs as gpuce does, so a bare id may have been meant for quite another job."""
    if chosen["ids"] and chosen["target"] is None:
        for run in (entry.run for entry in entries if entry.run.system != "local"):
            raise Refused(
                f"say whose id that is with --on. With --on {run.target[:60]} it is {name_of(run)}, by the batch "
                "system's numbering, not gpuce's; `gpuce show ID` gives a job's id there"
            )


def _check_end(run: RunUsage) -> None:
    if run.ended_at > time.time():
        raise Refused(
            f"nothing was changed, since {name_of(run)} would end in the future; "
            "to move its start instead, set ended as well as time"
        )


def _check_count(count: int, several: bool) -> None:
    if not count:
        raise Refused("no run in the accounts matches; `gpuce usage correct --user NAME` lists a user's")
    if count > 1 and not several:
        raise Refused(f"{count:,} runs match; choose one with its id, --on, --since or --until, or add --all")
    if count > _MOST_CHANGED:
        raise Refused(f"{count:,} runs match; change up to {_MOST_CHANGED:,} at a time, as with --month")


def _corrected(entry: Corrected, action: str, change: Change | None) -> tuple[RunUsage, bool]:
    """The run, and whether it is withdrawn."""
    if change:
        return (entry.run, True) if entry.withdrawn else (change(entry.run), False)
    if action == "verify_subject":
        return entry.run._replace(verified=True) if entry.run.subject else entry.run, entry.withdrawn
    return (entry.run, True) if action == "withdraw" else (entry.original, False)


def _find(home: Home, chosen: RunFilter, most: int) -> tuple[int, list[Corrected]]:
    """How many there are, and the first of them."""
    count = 0
    entries: list[Corrected] = []

    def visit(source: UsageRecords) -> None:
        nonlocal count
        for entry in _candidates(source, chosen):
            if _matches(entry.run, chosen):
                count += 1
                entries.extend([entry] if count <= most else [])

    if left_out := visit_sources(home, visit, read_corrections(home)):
        raise GpuceError(left_out[0])
    return count, entries


def _candidates(source: UsageRecords, chosen: RunFilter) -> Iterator[Corrected]:
    if source.corrected:
        faulty = {run for run, _ in source.leave_out_faulty()}
        for one in source.corrected:
            if chosen["only"] != "faulty" or one.run._replace(utc_offset=None) in faulty:
                yield one
    elif chosen["only"] == "faulty":
        yield from (Corrected(run, []) for run, _ in source.leave_out_faulty())
    elif chosen["only"] is None:
        yield from (Corrected(run, []) for run in source.runs_of(chosen["ids"], chosen["user"]))


def _matches(run: RunUsage, chosen: RunFilter) -> bool:
    since, until = chosen["since"], chosen["until"]
    return (
        (not chosen["ids"] or run.native_id in chosen["ids"])
        and chosen["user"] in (None, run.user)
        and chosen["vo"] in (None, run.vo)
        and chosen["target"] in (None, run.target)
        and ((since, until) == ALWAYS or (isinstance(run.ended_at, float) and since <= run.ended_at < until))
    )


def _view(entry: Corrected) -> AccountedRun:
    return {
        "run": run_view(entry.run),
        "withdrawn": entry.withdrawn,
        "fault": next((fault for _, fault in faults_among([entry.run])), None),
        "original": run_view(entry.original),
        "corrections": [
            {"at": at, "by": by, "reason": reason, "withdrawn": withdrawn, "run": run_view(run)}
            for at, by, reason, withdrawn, run in entry.corrections
        ],
    }


def run_view(run: RunUsage) -> RunView:
    devices = [held.devices for held in run.holdings]
    return {
        "system": run.system,
        "id": run.native_id,
        "target": run.target,
        "user": run.user,
        "vo": run.vo,
        "subject": run.subject,
        "subject_verified": bool(run.verified),
        "queue": run.queue,
        "started_at": _figure(run.started_at),
        "ended_at": _figure(run.ended_at),
        "gpus": _figure(sum(devices) if all(isinstance(n, int | float) for n in devices) else devices),
        "models": [held.model[:255] for held in run.holdings if held.model],
        "cpus": _figure(run.cpus),
        "nodes": _figure(run.nodes),
        "cpu_seconds": _figure(run.cpu_seconds),
        "host_memory_bytes": _figure(run.host_memory_bytes),
    }


def _figure(value: object) -> float | str | None:
    if value is None or (isinstance(value, int | float) and isfinite(value)):
        return value
    return str(value)[:60]
