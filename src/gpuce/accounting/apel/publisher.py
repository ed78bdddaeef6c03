"""Goes through the accounts, and decides what becomes of each run: published, held back, or passed over."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import NamedTuple

from gpuce.accounting.apel.months import MonthSender
from gpuce.accounting.apel.outbox import Outbox
from gpuce.accounting.apel.records import job_record, spoilt_its_message
from gpuce.accounting.apel.request import ApelRequest
from gpuce.accounting.apel.runs import RunSender
from gpuce.accounting.apel.server import key_of
from gpuce.accounting.complaints import complaints
from gpuce.accounting.correcting import run_view
from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.units import counted
from gpuce.model.usage import HOST, RunUsage
from gpuce.store.accounts.corrections import Corrected, read_corrections
from gpuce.store.accounts.published import Published, open_published
from gpuce.store.accounts.records import FaultyRun, UsageRecords
from gpuce.store.accounts.sources import faults_among, visit_sources

_FUTURE = "it is dated in the future; check the clocks"


class ApelOutcome(NamedTuple):
    records: dict[str, int]
    messages: int
    warnings: list[str]
    held_back: list[dict[str, object]]
    # How many runs of the period are of each VO that the site does not publish.
    other_vos: dict[str, int]


def publish(home: Home, request: ApelRequest) -> ApelOutcome:
    # Released APEL rejects accelerator messages, so they get a queue of their own.
    queues = {
        kind: os.path.join(request.folder, kind) if kind == "accelerators" else request.folder
        for kind in request.kinds
    }
    with open_published(home, request.policy.site.name or "") as published:
        box = Outbox(published, home.root, request.layout, queues)
        try:
            with published.transaction():
                done = _Pass(home, published, box, request)
                done.run()
                done.months.send()
                if done.found_lost_message:
                    published.doubt_unchecked_jobs()
                    _Pass(home, published, box, request._replace(kinds=["jobs"], republish=False)).run()
                box.flush()
        finally:
            messages = box.deliver()
    held_back = [{**run_view(run), "fault": fault} for run, fault in done.held_back]
    return ApelOutcome(box.counts, messages, done.warnings(), held_back, dict(done.other_vos))


class _Pass:
    def __init__(self, home: Home, published: Published, box: Outbox, request: ApelRequest) -> None:
        self.held_back: list[FaultyRun] = []
        self.other_vos: Counter[str] = Counter()
        # 0.1.1 sent a record that the server rejects, and does not say which others were in its message.
        self.found_lost_message = False
        self._corrected = read_corrections(home)
        self.months = MonthSender(published, box, request, self._corrected)
        self._runs = RunSender(published, box, request)
        self._home, self._published, self._request = home, published, request
        self._policy, self._site = request.policy, request.policy.site
        # For each account, how many runs of the period go without the subject that they named.
        self._unverified: Counter[str] = Counter()

    def run(self) -> None:
        if left_out := visit_sources(self._home, self._visit, self._corrected):
            raise GpuceError(f"nothing was published: {left_out[0]}")

    def warnings(self) -> list[str]:
        warnings = complaints(self.held_back, "held back")
        warnings += [
            f"the summaries of {month} are held back, since the server's may count jobs that the restored backup "
            f"lacks; import any that a batch system has logged, then add `--republish --month {month}`"
            for month in self.months.held_back
        ]
        if self.found_lost_message:
            warnings.append(
                "APEL may have rejected a message of gpuce 0.1.1, so that release's jobs are sent again"
            )
        if self._unverified:
            users = ", ".join(user[:60] for user, _ in self._unverified.most_common(5))
            warnings.append(
                f"nobody verified the subject of {counted(self._unverified.total(), 'job')} of {users}, so it is "
                "not published; `gpuce usage correct --verify-subject` vouches for it"
            )
        return warnings

    def _visit(self, source: UsageRecords) -> None:
        faulty = source.leave_out_faulty()
        if source.corrected:
            faults = {_name(run): fault for run, fault in faulty}
            were_faulty = {_name(run) for run, _ in faults_among(one.original for one in source.corrected)}
            for one in (one for one in source.corrected if _is_accounted(one.original, source)):
                self._note_stored(one.original, source, is_faulty=_name(one.original) in were_faulty)
                self._take_corrected(one, faults.get(_name(one.run)), source)
            return
        for run, fault in (one for one in faulty if _is_accounted(one.run, source)):
            self._note_stored(run, source, is_faulty=True)
            self._hold_back(run, fault)
        for run in (one for one in source.runs_ending_in(self.months.periods) if _is_accounted(one, source)):
            self._note_stored(run, source, is_faulty=False)
            self._take(run, source)

    def _take(self, stored: RunUsage, source: UsageRecords) -> None:
        if stored.ended_at > time.time():
            self._hold_back(stored, _FUTURE)
            return
        run = self._as_published(stored, source)
        if self._policy.publishes(run.vo):
            self._sum(run, self._runs.send(run, source))
        elif "sync" in self._request.kinds:
            for record in self._runs.jobs_at_server(run, source):
                self.months.count(record)

    def _take_corrected(self, corrected: Corrected, fault: str | None, source: UsageRecords) -> None:
        run, summed = None, None
        if not corrected.withdrawn:
            if fault := fault or (_FUTURE if corrected.run.ended_at > time.time() else None):
                self._hold_back(corrected.run, fault)
            else:
                run = self._as_published(corrected.run, source)
        refused = self._runs.send_corrected(corrected, run, source)
        if run and self._policy.publishes(run.vo):
            self._sum(run, refused)
        if "sync" not in self._request.kinds:
            return
        if run and self._policy.publishes(run.vo) and not refused:
            summed = key_of("jobs", job_record(run, self._site))
        for record in self._runs.jobs_at_server(corrected.original, source):
            if key_of("jobs", record) != summed:
                self.months.count(record)

    def _sum(self, run: RunUsage, refused: str | None) -> None:
        """A run whose own record is `refused` has true figures all the same."""
        if refused:
            self._hold_back(run, refused)
        if self.months.are_wanted:
            self.months.add(job := job_record(run, self._site))
            if not refused:
                self.months.count(job)

    def _as_published(self, stored: RunUsage, source: UsageRecords) -> RunUsage:
        run = self._policy.as_published(stored, source.origin)
        if self._request.covers(run) and not self._policy.publishes(run.vo):
            self.other_vos[run.vo or self._site.fallback_vo] += 1
        elif self._request.covers(run) and run.subject != stored.subject:
            self._unverified[run.user] += 1
        return run

    def _note_stored(self, run: RunUsage, source: UsageRecords, is_faulty: bool) -> None:
        """What 0.1.1 may have made of it."""
        self.months.add_former(run)
        if "jobs" in self._request.kinds and (is_faulty or spoilt_its_message(run)):
            sent = self._published.sent_run("jobs", run, source)
            self.found_lost_message |= sent is not None and sent.state == "unchecked"

    def _hold_back(self, run: RunUsage, fault: str) -> None:
        if self._policy.publishes(run.vo):
            self.held_back.append(FaultyRun(run, fault))


def _is_accounted(run: RunUsage, source: UsageRecords) -> bool:
    """For a run inside a batch job, it is the batch job that is. A host accounts for its own runs."""
    return run.system != HOST and not (source.origin == "allocation" and run.system == "local")


def _name(run: RunUsage) -> tuple[object, ...]:
    return run.system, run.native_id, run.target, run.ended_at
