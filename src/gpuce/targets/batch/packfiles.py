"""The daemon's side of a packed sweep's files. All of it blocks, and runs as the sweep's owner."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuce.model.attempt import Receipt
from gpuce.model.job import StoredJob
from gpuce.model.receipts import checked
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


def offer(cluster: Cluster, jobs: list[StoredJob], is_last: bool) -> None:
    """From now on, an allocation may take their attempts."""
    batch, _ = batchfolder.fill(cluster, jobs)
    disk.sync_folder(batch.folder)
    folder = pack_folder(os.path.dirname(batch.folder), pack_of(jobs[0].submission))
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
            if attempt in to_bar:
                _bar(cluster, attempt)
            if (taker := files.taker(attempt.files)) is not None:
                sights.append(Sight(attempt, taker, {} if taker.void else _receipt_of(attempt)))
        except OSError:
            if not cluster.site.home.system:
                raise
            # Its owner has spoilt them, which must not keep the attempt open.
            sights.append(Sight(attempt, files.Taker(), {}))
    return sights


def _bar(cluster: Cluster, attempt: ScheduledAttempt) -> None:
    jobfiles.provide(attempt.job, cluster.site.home)
    if not files.void(attempt.files) and attempt.life is not None and attempt.life.stop is not None:
        with suppress(OSError):  # Its allocation is cancelled if it does not stop.
            files.ask_to_cancel(attempt.files)


def _receipt_of(attempt: ScheduledAttempt) -> Receipt:
    progress = files.read_progress(attempt.files, attempt.token)
    return checked(files.read_receipt(attempt.files, attempt.token) or progress) or {}
