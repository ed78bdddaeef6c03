"""Where a job's own files are in the state folder.

They lie in its submission's folder, under names that start with its id, since a folder for each job would cost
another inode and another call to a file server. A job with a sandbox needs a folder, and one from 0.1.1 has one.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

import msgspec

from gpuce.home import Home
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob, Submission
from gpuce.shepherd import files, packfolder
from gpuce.system import disk, export, owners

STREAMS = "stdout", "stderr"
# A batch's folder is named by its tag.
BATCH_FOLDER = re.compile("g[0-9a-f]{13}")
# The folder with a note of each batch that was handed to a host.
HANDED = "handed"
# The files of a batch's folder that hold no variables.
_WITHOUT_VARIABLES = re.compile(r"orders|submitting|log\..*")
_JOBS_IN_A_FOLDER = 1000
_LONGEST_CONTEXT = 64 << 20
# A folder's owner can fill it with more names than the daemon has memory for.
_MOST_LISTED = 2_000_000
# Up to here, trying each name that an attempt's files may have is quicker than listing a folder.
_FEW_ATTEMPTS = 20
# An owner can give a job any serial.
_MOST_ORDERS = 2000


def has_folder(submission: Submission) -> bool:
    return submission.spec.sandbox is not None or submission.edition == 1


def prefix_of(job: StoredJob, home: Home) -> str:
    """How the paths of its files begin."""
    if has_folder(job.submission):
        return home.job_folder(job.id) + "/"
    return f"{_shared_folder(job.submission, job.id, home)}/{job.id}."


def files_of(job: StoredJob, home: Home, serial: int | None = None) -> str:
    """An attempt's files are this path with a suffix. It is the latest attempt, unless `serial` says otherwise."""
    return f"{prefix_of(job, home)}{job.serial if serial is None else serial}"


def context_file(submission: Submission, home: Home) -> str:
    return home.context_file(submission.id, submission.variables_tag)


def may_have_files(job: StoredJob) -> bool:
    return job.serial > 0 or has_folder(job.submission)


def nodes_see(submission: Submission) -> bool:
    """Whether its shepherds read and write its folder from other machines, as a batch target's terms say."""
    return isinstance(submission.terms, dict) and bool(submission.terms.get("shepherd_in_sight"))


# These block.


def read_context(submission: Submission, home: Home) -> Context:
    """Its owner can write the file."""
    try:
        return msgspec.convert(disk.read_json(context_file(submission, home), _LONGEST_CONTEXT), Context)
    except (OSError, msgspec.ValidationError):
        raise Refused("its stored variables are gone or damaged; submit it anew") from None


def provide(job: StoredJob, home: Home) -> None:
    """Under the system daemon, only root can make a job's own folder."""
    if home.system and has_folder(job.submission):
        uid = job.submission.owner.uid
        with suppress(OSError, GpuceError):  # Its shepherd will find the disk full, and say so.
            if own := export.holder(home.submission_folder(job.submission.id), uid):
                export.provide(home.job_folder(job.id), own, uid)
            else:
                owners.provide_folder(home.job_folder(job.id), uid)


def marks(submission: Submission, home: Home, first_id: int) -> dict[int, int]:
    """For each of its jobs from `first_id` on that has one, the serial of the last attempt that was taken."""
    found: dict[int, int] = {}
    for shard in range(first_id // _JOBS_IN_A_FOLDER, submission.ids[-1] // _JOBS_IN_A_FOLDER + 1):
        ids = range(
            max(shard * _JOBS_IN_A_FOLDER, first_id),
            min((shard + 1) * _JOBS_IN_A_FOLDER, submission.ids.stop),
        )
        if has_folder(submission):
            names = [f"{job_id}.{name}" for job_id in ids for name in listed(home.job_folder(job_id))]
        else:
            names = listed(_shared_folder(submission, ids[0], home))
        for name in names:
            if (match := re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,9})\.taken", name)) and int(match[1]) in ids:
                found[int(match[1])] = max(found.get(int(match[1]), 0), int(match[2]))
    return found


def remove(jobs: Iterable[StoredJob], home: Home) -> None:
    for job in jobs:
        if job.spec.pack or (job.submission.places and job.serial > job.attempts):
            _bar_orders(job, home)
        if has_folder(job.submission):
            export.remove_folder(home.job_folder(job.id), job.submission.owner.uid)
            continue
        for name in _possible_names(job, home):
            with suppress(OSError):
                os.unlink(prefix_of(job, home) + name)


def _bar_orders(job: StoredJob, home: Home) -> None:
    """A job that is packed, or was before it was moved, has orders among those of the jobs that stay."""
    for serial in range(max(job.serial - _MOST_ORDERS, 0) + 1, job.serial + 1):
        with suppress(OSError):
            folder = home.submission_folder(job.submission.id)
            packfolder.bar_for_good(folder, job.id, serial, files_of(job, home, serial))


def remove_variables(submission: Submission, home: Home) -> None:
    """Its environment, and the copies of it that a scheduler was given."""
    folder = home.submission_folder(submission.id)
    paths = context_files(submission, home)
    for batch in filter(BATCH_FOLDER.fullmatch, listed(folder) if submission.targets != ("local",) else ()):
        paths += [
            f"{folder}/{batch}/{name}"
            for name in listed(f"{folder}/{batch}")
            if not _WITHOUT_VARIABLES.fullmatch(name)
        ]
    for path in paths:
        with suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(path)


def context_files(submission: Submission, home: Home) -> list[str]:
    """The submission's own, and those of its jobs whose variables have been changed."""
    own = home.context_file(submission.id)
    folder, name = os.path.split(own)
    return [
        own,
        *(f"{folder}/{other}" for other in listed(folder) if re.fullmatch(rf"{name}\.[0-9a-f]+", other)),
    ]


def listed(folder: str) -> list[str]:
    """Nothing for a folder that is absent, or that its owner has spoilt."""
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in islice(entries, _MOST_LISTED)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _possible_names(job: StoredJob, home: Home) -> list[str]:
    """Of its files, without their prefix. Its serial may be any number that its owner wrote in a mark's name."""
    if job.serial <= _FEW_ATTEMPTS:
        serials = range(1, job.serial + 1)
        return [*STREAMS, *(f"{serial}{suffix}" for serial in serials for suffix in files.SUFFIXES)]
    folder, start = os.path.split(prefix_of(job, home))
    return [name.removeprefix(start) for name in listed(folder) if name.startswith(start)]


def _shared_folder(submission: Submission, job_id: int, home: Home) -> str:
    folder = home.submission_folder(submission.id)
    return folder if submission.count <= _JOBS_IN_A_FOLDER else f"{folder}/{job_id // _JOBS_IN_A_FOLDER}"
