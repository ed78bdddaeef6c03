"""Sends the records that are of one run: its job record, and its accelerator records."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import cast

from gpuce.accounting.apel.outbox import Outbox
from gpuce.accounting.apel.records import accelerator_records, is_dated, job_record, keys_only
from gpuce.accounting.apel.request import ApelRequest
from gpuce.accounting.apel.server import JobRecord, Record, key_of, refusal, replacing
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.corrections import Corrected
from gpuce.store.accounts.published import Published, RecordSet
from gpuce.store.accounts.records import UsageRecords

_KINDS = "jobs", "accelerators"


class RunSender:
    """A method that sends returns why the job record could not go, if so."""

    def __init__(self, published: Published, box: Outbox, request: ApelRequest) -> None:
        self._published, self._box, self._request = published, box, request
        self._kinds = [kind for kind in _KINDS if kind in request.kinds]
        self._corrected = {kind: published.record_sets(kind) for kind in _KINDS}

    def send(self, run: RunUsage, source: UsageRecords) -> str | None:
        """A sound run that was never corrected, unless the server has it."""
        fault = None
        for kind in self._kinds if self._request.covers(run) else ():
            sent = self._published.sent_run(kind, run, source)
            if sent and sent.state != "doubtful" and not self._request.republish:
                continue
            records = self._records(kind, run)
            if kind == "jobs" and (fault := self._refusal(_job(records[0]), replaces_its_own=bool(sent))):
                continue
            self._published.add_run(kind, run, source, sent)
            self._box.add(kind, records)
        return fault

    def send_corrected(self, corrected: Corrected, run: RunUsage | None, source: UsageRecords) -> str | None:
        """Replaces what the server has of it with `run`, or with nothing, even if it is outside the period."""
        fault, original, name = None, corrected.original, _name(corrected.original)
        again = self._request.republish and run is not None and self._request.covers(run)
        for kind in self._kinds:
            old, kept = self._at_server(kind, original, source), self._corrected[kind].get(name)
            is_due = run is not None and self._is_due(run, original, bool(old))
            was_sent = kept is not None and kept.digest == f"{len(corrected.corrections)} 1"
            if kind == "jobs" and is_due and was_sent and not again:
                continue
            new = self._records(kind, run) if run and is_due else []
            if kind == "jobs" and new:
                own = key_of(kind, new[0]) in [key_of(kind, record) for record in old]
                new = [] if (fault := self._refusal(_job(new[0]), replaces_its_own=own)) else new
            digest = f"{len(corrected.corrections)} {len(new)}"
            if (old or new) and (again or not kept or kept.digest != digest):
                records = replacing(kind, old, new)
                self._box.add(kind, records)
                self._corrected[kind][name] = kept = RecordSet(digest, records)
                self._published.keep_record_set(kind, name, kept)
                self._published.add_run(
                    kind, original, source, self._published.sent_run(kind, original, source)
                )
        return fault

    def jobs_at_server(self, original: RunUsage, source: UsageRecords) -> list[JobRecord]:
        return list(map(_job, self._at_server("jobs", original, source)))

    def _at_server(self, kind: str, original: RunUsage, source: UsageRecords) -> Sequence[Record]:
        """The records that it has of a run. Only their keys are sure to be right."""
        if kept := self._corrected[kind].get(_name(original)):
            return kept.records or []
        sent = self._published.sent_run(kind, original, source)
        if not sent or not is_dated(original):
            return []
        started_at = original.started_at + sent.ended_at - original.ended_at
        run = keys_only(original)._replace(started_at=started_at, ended_at=sent.ended_at)
        records = self._records(kind, self._request.policy.as_published(run, source.origin))
        return [record for record in records if kind != "jobs" or not refusal(_job(record))]

    def _is_due(self, run: RunUsage, original: RunUsage, was_sent: bool) -> bool:
        if self._request.policy.publishes(run.vo):
            return was_sent or self._request.covers(run)
        # A VO that is no longer published keeps what the server has of it.
        return was_sent and run.vo == original.vo

    def _records(self, kind: str, run: RunUsage) -> list[Record]:
        site = self._request.policy.site
        return [job_record(run, site)] if kind == "jobs" else list(accelerator_records(run, site))

    def _refusal(self, job: JobRecord, replaces_its_own: bool) -> str | None:
        if not replaces_its_own and self._published.has_job(job["LocalJobId"], job["EndTime"]):
            return "APEL would store it in place of another job with the same id and end"
        return refusal(job)


def _job(record: Record) -> JobRecord:
    """For one of the kind `jobs`."""
    return cast(JobRecord, record)


def _name(original: RunUsage) -> str:
    return json.dumps([original.system, original.native_id, original.ended_at])
