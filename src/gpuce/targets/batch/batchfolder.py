"""A batch's folder: filling it and submitting from it, and what it shows after a crash. All of this blocks."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import re
import shutil
import time
from contextlib import suppress
from functools import partial
from itertools import islice

from gpuce.model.errors import Refused
from gpuce.model.job import StoredJob
from gpuce.shepherd.batch import UNCOUNTED
from gpuce.system import disk, export, owners
from gpuce.targets import jobfiles
from gpuce.targets.batch.batches import make_batch
from gpuce.targets.batch.bundle import bundle
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.launch import provide_pythons
from gpuce.targets.batch.scheduler import Batch
from gpuce.targets.batch.shell import CommandFailed

# Locked by the submit command for as long as it lives, which may be longer than the daemon.
_LOCK = "submitting"
_MAX_ORDER_BYTES = 16 << 20
# A batch's owner can rewrite its orders, and the store cannot be asked for a number of just any size.
_TOKEN = re.compile(r"[^.]*\.([0-9]{1,18})\.([0-9]{1,9})")


class Full(Refused):
    """The scheduler takes no more jobs, or not so many at once."""


def fill(cluster: Cluster, jobs: list[StoredJob]) -> tuple[Batch, Session]:
    """Makes the folder, with all but the script. The session's commands run in it."""
    context = cluster.context(jobs[0].submission)
    scheduler, shell = cluster.session(context["environ"])
    submission, home = jobs[0].submission, cluster.site.home
    own = export.holder(home.submission_folder(submission.id), submission.owner.uid)
    batch = make_batch(cluster, scheduler, jobs, context, own)
    # One that is there already may hold anything, and may have been submitted.
    os.makedirs(batch.folder)
    for job in jobs:
        jobfiles.provide(job, home)
    with owners.acting_as(submission.owner.uid if own else os.geteuid()):
        shepherd = bundle(home, own) if scheduler.runs_shepherd else None
    cluster.provide_inbox(submission.owner.uid)
    shell = dataclasses.replace(shell, cwd=batch.folder)
    if shepherd is not None:
        os.symlink(os.path.relpath(shepherd, batch.folder), f"{batch.folder}/shepherd.pyz")
        provide_pythons(batch.folder, cluster.settings.python, context["environ"], cluster.site.environ)
    scheduler.prepare(shell, batch)
    _write(f"{batch.folder}/orders", "".join(json.dumps(order) + "\n" for order in batch.orders), 0o600)
    return batch, Session(scheduler, shell)


def submit(cluster: Cluster, jobs: list[StoredJob], remarks: list[str]) -> list[str]:
    """The native id of each job. What the scheduler remarks is added to `remarks`."""
    batch, (scheduler, shell) = fill(cluster, jobs)
    if cluster.counts_first(jobs[0].submission):
        _write(f"{batch.folder}/{UNCOUNTED}", "", 0o600)
    handover = scheduler.render(batch)
    _write(f"{batch.folder}/script", handover.text, 0o700)
    with open(f"{batch.folder}/{_LOCK}", "x") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        disk.sync_folder(batch.folder)
        try:
            submitting = dataclasses.replace(shell, keep=(lock.fileno(),), remarks=remarks)
            ids = scheduler.submit(submitting, batch, handover)
        except CommandFailed as error:
            if error.status is None or re.search(scheduler.transient, str(error), re.IGNORECASE):
                raise
            # It is a refusal only if the scheduler is there to say that it does not have the job.
            if not (ids := scheduler.find(shell, batch.name, batch.size) or []):
                if scheduler.full and re.search(scheduler.full, str(error), re.IGNORECASE):
                    # There may be thousands of tries.
                    shutil.rmtree(batch.folder, ignore_errors=True)
                    raise Full(str(error)) from None
                raise Refused(str(error)) from None
    assert len(ids) == batch.size, f"{len(ids)} ids for {batch.size} jobs"
    return ids


def await_submit_command(folder: str, timeout: float) -> bool:
    """Waits for one that has outlived its daemon. False if none was ever started for this batch."""
    os.makedirs(folder, exist_ok=True)
    with suppress(FileExistsError), open(f"{folder}/{_LOCK}", "x"):
        return False  # Nor can one be started now, by a host that was only stalled.
    if not os.path.exists(f"{folder}/script"):
        return False  # It was never written, or has been cleared away since its jobs ended.
    with open(f"{folder}/{_LOCK}", "r+", opener=_without_waiting) as lock:
        deadline = min(os.fstat(lock.fileno()).st_mtime, time.time()) + timeout
        while not disk.try_lock(lock.fileno()) and time.time() < deadline:
            time.sleep(0.1)
    return True


def _without_waiting(path: str, flags: int) -> int:
    """The batch's owner may have put a named pipe in a file's place."""
    return os.open(path, flags | os.O_NONBLOCK)


def first_orders(folder: str) -> list[tuple[str, int, int]]:
    """For each batch of a submission: its tag, and the job and serial of its first task."""
    tags = filter(jobfiles.BATCH_FOLDER.fullmatch, jobfiles.listed(folder))
    return [(tag, *first) for tag in tags for first in read_orders(f"{folder}/{tag}", 1)]


def read_orders(folder: str, most: int) -> list[tuple[int, int]]:
    """The job and serial of each task. Orders that are not whole were never submitted."""
    try:
        with open(f"{folder}/orders", "rb", opener=_without_waiting) as orders:
            lines = islice(iter(partial(orders.readline, _MAX_ORDER_BYTES), b""), most)
            tokens = [_TOKEN.fullmatch(json.loads(line)["token"]) for line in lines]
        return [(int(token[1]), int(token[2])) for token in tokens if token] if all(tokens) else []
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, RecursionError):
        return []


def _write(path: str, text: str, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())
