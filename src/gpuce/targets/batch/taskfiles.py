"""The daemon's side of the files that it shares with a batch job. All of it blocks, and runs as the job's owner."""

from __future__ import annotations

import glob
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from gpuce.model.attempt import Receipt
from gpuce.model.receipts import checked
from gpuce.model.states import State
from gpuce.shepherd import files
from gpuce.shepherd.batch import UNCOUNTED
from gpuce.targets import jobfiles, workspaces
from gpuce.targets.batch.attempts import ScheduledAttempt, changed_limit, terms_of
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.endings import Evidence
from gpuce.targets.batch.nonstarters import complaint
from gpuce.targets.batch.scheduler import Status, Tracked
from gpuce.targets.batch.watch import Answer, is_vouched_for
from gpuce.targets.orders import order_for

_NOTE = re.compile(r"([0-9]{1,18})\.(started|ended)")
_NOTES_AT_ONCE = 1000


def empty_inbox(cluster: Cluster, uid: int) -> list[tuple[int, str]]:
    """The job and event of each note that a shepherd has left. Its user can put anything there, and any number."""
    inbox = cluster.inbox(uid)
    with os.scandir(inbox) as entries:
        notes = [note for entry in islice(entries, _NOTES_AT_ONCE) if (note := _NOTE.fullmatch(entry.name))]
    found = []
    for note in notes:
        with suppress(OSError):
            os.unlink(f"{inbox}/{note[0]}")
            found.append((int(note[1]), note[2]))
    return found


def gather(cluster: Cluster, answers: Sequence[Answer]) -> list[Evidence]:
    """Adds what the files say to what the scheduler said. The jobs are all with one cluster."""
    if away := [one for one in answers if not _in_sight(one.question.attempt)]:
        scheduler, shell = cluster.session_of(away[-1].question.attempt.job.submission)
        scheduler.collect(shell, [_tracked(cluster, answer) for answer in away])
    gathered = []
    for answer in answers:
        try:
            gathered.append(_evidence(cluster, answer))
        except OSError:
            if not cluster.site.home.system:
                raise
            gathered.append(Evidence(status=answer.status, unread=True))
    looked_at = set()
    for answer, evidence in zip(answers, gathered, strict=True):
        if (job := answer.question.attempt.job).spec.snapshot and _has_lost_its_shepherd(evidence):
            # One look at a copy serves all the jobs that share it, but for those whose ending depends on it.
            if job.submission.id not in looked_at or evidence.receipt.get("delivering"):
                evidence.receipt = workspaces.after_lost_shepherd(job, cluster.site.home, evidence.receipt)
            looked_at.add(job.submission.id)
    return gathered


def _has_lost_its_shepherd(evidence: Evidence) -> bool:
    over = evidence.status is None or evidence.status.state == "ended"
    return over and bool(evidence.receipt) and "ended_at" not in evidence.receipt


def _tracked(cluster: Cluster, answer: Answer) -> Tracked:
    """The files of a job that the scheduler has forgotten may have come back all the same."""
    attempt, site = answer.question.attempt, cluster.site
    order, status = order_for(attempt.job, site.home, site.settings), answer.status or Status("unknown")
    return Tracked(
        answer.question.native_id, cluster.batch_folder(attempt), attempt.handle["task"], order, status
    )


def _evidence(cluster: Cluster, answer: Answer) -> Evidence:
    """Files are read only for the few jobs that they can say something new about."""
    question, status = answer.question, answer.status
    attempt, path = question.attempt, question.attempt.files
    evidence = Evidence(status=status, receipt_came_first=question.has_receipt)
    over = status is None or status.state == "ended"
    queued = status is not None and status.state in ("waiting", "held")
    unheard_of = is_vouched_for(attempt, cluster) and not queued and not question.has_progress
    if status and not over and _in_sight(attempt) and (limit := changed_limit(attempt, status.time_limit)):
        with suppress(OSError):  # The shepherd asks for itself before it acts on its limit.
            files.write_limit(path, limit)
    if over or question.has_receipt or question.started == queued or unheard_of:
        progress = files.read_progress(path, attempt.token)
        evidence.receipt = checked(files.read_receipt(path, attempt.token) or progress) or {}
        if over and not evidence.receipt:
            log = _tail(f"{glob.escape(cluster.batch_folder(attempt))}/log.{attempt.handle['task']}")
            if _in_sight(attempt):
                home = cluster.site.home
                shared = home.system and cluster.site.settings.system.shared_folder
                evidence.log = complaint(log, status, shared or home.base, home.system)
                # Once it is given up, it must not start after all.
                giving_up = evidence.log or status is not None or question.given_up
                evidence.untaken = files.void(path) if giving_up else files.taker(path) is None
    return evidence


def _tail(pattern: str) -> str | None:
    """None if there is no such log."""
    if not (paths := list(filter(os.path.isfile, sorted(glob.glob(pattern) + glob.glob(pattern + ".*"))))):
        return None
    text = ""
    for path in paths:
        with open(path, errors="replace") as file:
            text += file.read(1 << 16)
    return "; ".join(text.strip().splitlines()[-3:])[-1200:]


def exited_by_itself(attempt: ScheduledAttempt) -> bool:
    receipt = checked(files.read_receipt(attempt.files, attempt.token)) or {}
    return receipt.get("exit_code") is not None and not receipt.get("cause")


def ask_to_stop(attempts: Iterable[ScheduledAttempt]) -> set[ScheduledAttempt]:
    """Returns those that have a shepherd to hear it."""
    heard = set()
    for attempt in attempts:
        with suppress(OSError):
            if (
                attempt.job.state is not State.SUSPENDED
                and _in_sight(attempt)
                and not files.void(attempt.files)
            ):
                files.ask_to_cancel(attempt.files)
                heard.add(attempt)
    return heard


def void(cluster: Cluster, attempts: Iterable[ScheduledAttempt]) -> list[ScheduledAttempt]:
    """Returns those that no shepherd had taken, and that now none can."""
    voided = []
    for attempt in attempts:
        jobfiles.provide(attempt.job, cluster.site.home)
        voided += [attempt] * files.void(attempt.files)
    return voided


def tell_limit(attempts: Iterable[ScheduledAttempt], seconds: float) -> None:
    for attempt in filter(_in_sight, attempts):
        files.write_limit(attempt.files, seconds)


def let_start(batch_folders: Iterable[str]) -> None:
    for folder in batch_folders:
        with suppress(OSError):
            os.unlink(f"{folder}/{UNCOUNTED}")


def clear_away(cluster: Cluster, over: Sequence[tuple[Answer, Receipt]]) -> None:
    """These attempts' endings are stored, so the scheduler may let go of them."""
    for answer, receipt in over:
        if not _in_sight(attempt := answer.question.attempt):
            # Once the scheduler has forgotten it, only this would keep a damaged store from running it again.
            ended_at = receipt.get("ended_at") or time.time()
            files.write_receipt(attempt.files, attempt.token, {**receipt, "ended_at": ended_at})
    own = {
        one.question.native_id: one.status for one, _ in over if one.question.native_id and not one.taken_over
    }
    scheduler, shell = cluster.session_of(attempt.job.submission)
    if kept := [job for job, status in own.items() if status and (status.parked or status.state != "ended")]:
        scheduler.control(shell, "cancel", kept)
    scheduler.forget(shell, list(own))


def _in_sight(attempt: ScheduledAttempt) -> bool:
    return terms_of(attempt.job.submission)["shepherd_in_sight"]
