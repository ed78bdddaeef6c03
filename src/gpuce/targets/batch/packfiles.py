"""The daemon's side of a packed sweep's files. All of it blocks, and runs as the sweep's owner."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.model.receipts import checked
from gpuce.model.states import State
from gpuce.shepherd import files, packfolder
from gpuce.system import disk
from gpuce.targets import jobfiles
from gpuce.targets.batch import batchfolder
from gpuce.targets.batch.attempts import ScheduledAttempt, pack_folder, pack_of
from gpuce.targets.batch.cluster import Cluster


class Sight(NamedTuple):
    """What the files show of an attempt that has a mark."""

    attempt: ScheduledAttempt
    taker: files.Taker
    # Without `ended_at`, it is progress.
    receipt: Receipt
    # It was void before this look.
    was_void: bool = False


def offer(cluster: Cluster, jobs: list[StoredJob], is_last: bool, open_batches: Collection[str]) -> None:
    """From now on, an allocation may take their attempts, and those of the other `open_batches` alone."""
    batch, _ = batchfolder.fill(cluster, jobs)
    disk.sync_folder(batch.folder)
    folder = pack_folder(os.path.dirname(batch.folder), pack_of(jobs[0].submission))
    packfolder.remove_batches(folder, but=open_batches)
    packfolder.add_batch(folder, jobs[0].id, batch.tag, is_last)


def look(
    cluster: Cluster, attempts: Sequence[ScheduledAttempt], to_bar: Collection[ScheduledAttempt]
) -> list[Sight]:
    """Those `to_bar` are voided unless they have been taken, and asked to stop if that is wanted of them."""
    for folder in {os.path.dirname(attempt.files) for attempt in attempts}:
        files.look_afresh(folder + "/")
    sights = []
    for attempt in attempts:
        try:
            if sight := _sight(cluster, attempt, attempt in to_bar):
                sights.append(sight)
        except OSError:
            if not cluster.site.home.system:
                raise
            # Its owner has spoilt them, which must not keep the attempt open.
            sights.append(Sight(attempt, files.Taker(), {}))
    return sights


def _sight(cluster: Cluster, attempt: ScheduledAttempt, bar: bool) -> Sight | None:
    life, taker = attempt.life, files.taker(attempt.files)
    if taker == files.VOID:
        return Sight(attempt, files.VOID, {}, was_void=True)
    if taker is None and attempt.job.state in (State.RUNNING, State.SUSPENDED):
        taker = files.Taker()  # Its mark has been deleted.
    if taker is None and bar:
        jobfiles.provide(attempt.job, cluster.site.home)
        if files.void(attempt.files):
            return Sight(attempt, files.VOID, {})
        taker = files.taker(attempt.files)
    if taker is None:
        return None
    if bar and life is not None and life.stop is not None:
        with suppress(OSError):  # Its allocation is cancelled if it does not stop.
            files.ask_to_cancel(attempt.files)
    return Sight(attempt, taker, _receipt_of(attempt))


def _receipt_of(attempt: ScheduledAttempt) -> Receipt:
    progress = files.read_progress(attempt.files, attempt.token)
    return checked(files.read_receipt(attempt.files, attempt.token) or progress) or {}
