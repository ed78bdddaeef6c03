"""Putting a backup in the place of a queue's store, with its daemon stopped. These block.

The world has gone on since the backup. A job's files show whether it has run meanwhile, and the next daemon compares
the store with them. Where those files are gone, as on a new machine, the job is lost, so that only its owner can
have it run again.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpuce.home import FORMER_NAMES, Home
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import StoredJob
from gpuce.model.users import user_name
from gpuce.queue import records
from gpuce.queue.backup import Manifest, unpacked
from gpuce.shepherd import files
from gpuce.store import copies, journal, names
from gpuce.store.accounts.published import doubt_months
from gpuce.store.rewinding import Rewound, Since, leaseholders, rewind
from gpuce.system import disk, export, owners
from gpuce.targets.jobfiles import files_of

# Where nothing shows which ids were given out after the backup, a link with this text passes over ten million.
_SKIPPED = "10000000 skipped-by-a-restore"
_BESIDE_A_DATABASE = "-wal", "-shm", "-journal"


class Restored(NamedTuple):
    made_at: float
    jobs: int
    held: int
    lost: int
    # The folder that has all that was replaced, if anything was.
    kept: str | None


def restore(home: Home, path: str) -> Restored:
    """The queue must be locked. It may be run again after an interruption."""
    with unpacked(path, home.root) as (manifest, folder):
        return _Restorer(home, manifest, folder).run()


def _months_since(moment: float) -> set[str]:
    days = *range(int(moment), int(time.time()), 24 * 3600), time.time()
    return {time.strftime("%Y-%m", time.gmtime(day)) for day in days}


class _Restorer:
    def __init__(self, home: Home, manifest: Manifest, folder: str) -> None:
        self._home, self._manifest, self._folder = home, manifest, folder
        self._kept: str | None = None
        self._recorded_tag = lru_cache(maxsize=1)(self._tag_on_record)
        self._has_purges = lru_cache(maxsize=1)(lambda first_id: bool(records.purges(home, first_id)))

    def run(self) -> Restored:
        home, manifest = self._home, self._manifest
        own = f"hosts/{manifest.instance}/store.db"
        self._refuse_wrong_place()
        if is_another := self._is_another_queue(f"{self._folder}/{own}"):
            if self._other_hosts():
                raise Refused(
                    f"{home.root} has other queues' jobs under the same ids; restore into an empty folder"
                )
            for name in "submissions", "jobs", "keys", "ids":
                self._put_aside(f"{home.root}/{name}")
        # Before the jobs' files are looked for, since those on a site's export are reached through links.
        self._restore_links()
        # Another host may be using its store, so only one that is absent is restored.
        others = [name for name in manifest.files if name.endswith("/store.db") and name != own]
        later = self._sound_copy()
        rewound = [self._rewind(own, later, same_queue=not is_another)]
        absent = [name for name in others if not os.path.exists(self._place_of(name))]
        rewound += [self._rewind(name, None) for name in absent]

        withheld = self._of_former_leaseholders(f"{self._folder}/{own}")
        for name, uid in sorted(manifest.files.items(), key=lambda item: item[0] == own):
            if os.path.dirname(self._place_of(name)) not in withheld:
                self._restore_file(name, uid, replace=name == own)
        unread = absent if later else [own, *absent]
        if self._has_moved() or not all(os.path.exists(self._journal_of(name)) for name in unread):
            doubt_months(home, _months_since(manifest.made_at))
        if manifest.instance != home.instance:
            os.makedirs(former := f"{home.local}/{FORMER_NAMES}", exist_ok=True)
            open(f"{former}/{manifest.instance}", "w").close()
        with suppress(OSError):
            disk.sync_folder(f"{home.root}/ids")
        held, lost = sum(one.held for one in rewound), sum(one.lost for one in rewound)
        return Restored(manifest.made_at, manifest.jobs, held, lost, self._kept)

    def _refuse_wrong_place(self) -> None:
        home, manifest = self._home, self._manifest
        if manifest.system and not home.system:
            raise Refused(
                "this is a backup of a site's queue; run `gpuce site init`, stop the daemon, and try again"
            )
        if home.system and not manifest.system:
            raise Refused(
                "this is a backup of a private queue; set GPUCE_HOME to the folder to restore it in"
            )
        if manifest.pretend != home.pretend:
            raise Refused(f"this is a backup of a queue of {'pretend' if manifest.pretend else 'real'} GPUs")
        if manifest.instance in self._other_hosts():
            raise Refused(f"this is a backup of the queue of {manifest.instance}; restore it on that host")
        for uid, name in manifest.users.items() if home.system else ():
            if (now := user_name(int(uid))) not in (name, uid) and name != uid:
                raise Refused(f"the uid {uid} was {name}'s and is {now}'s here, who would get their jobs")

    def _other_hosts(self) -> list[str]:
        home = self._home
        hosts = set(os.listdir(home.hosts)) - {home.instance}
        return [name for name in hosts if os.path.exists(f"{home.hosts}/{name}/store.db")]

    def _is_another_queue(self, store: str) -> bool:
        """Whether the folder has given the backup's ids to other jobs, as when a new site has been tried out."""
        for ids, _ in names.given_out(self._home, 1):
            link = self._manifest.links.get(f"ids/{ids.start}")
            if link and link[0].split()[0] != str(len(ids)):
                return True
        return any(self._tag_on_record(one.id) not in (None, one.tag) for one in copies.submissions_in(store))

    def _tag_on_record(self, first_id: int) -> str | None:
        record = records.read(self._home, first_id)
        return None if record is None else record.submission.tag

    def _sound_copy(self) -> str | None:
        """Of the store that is being replaced."""
        with suppress(GpuceError, FileNotFoundError):
            copies.copy_store(self._home.store, copy := f"{self._folder}/later.db", in_place=False)
            return copy
        return None

    def _rewind(self, name: str, later: str | None, same_queue: bool = False) -> Rewound:
        since = Since(self._manifest.made_at, self._journal_of(name), later, same_queue)
        return rewind(f"{self._folder}/{name}", since, self._has_evidence)

    def _journal_of(self, store: str) -> str:
        return journal.path_beside(self._place_of(store))

    def _has_evidence(self, job: StoredJob, is_open: bool) -> bool:
        """Before it deletes any mark, a purge removes the submission's record and notes the jobs of a sweep."""
        home, submission = self._home, job.submission
        if self._recorded_tag(submission.id) == submission.tag or self._has_purges(submission.id):
            return True
        with owners.acting_as(submission.owner.uid):
            # One that a scheduler has accepted is never handed over again, and may be about to start.
            return is_open and (
                os.path.lexists(files_of(job, home) + files.MARK)
                or (job.native_id is not None and os.path.isdir(home.submission_folder(submission.id)))
            )

    def _of_former_leaseholders(self, store: str) -> set[str]:
        """The folders whose variables would go to an account which another subject has by now."""
        holders = leaseholders(store)
        return {
            self._home.submission_folder(one.id)
            for one in copies.submissions_in(store)
            if one.owner.subject and holders.get(one.owner.uid) not in (None, one.owner.subject)
        }

    def _last_ids(self) -> range | None:
        """The last that had been given out when the backup was made."""
        chain = [
            (int(name.removeprefix("ids/")), int(text.split()[0]))
            for name, (text, _) in self._manifest.links.items()
            if name.startswith("ids/")
        ]
        return range(max(chain)[0], sum(max(chain))) if chain else None

    def _has_moved(self) -> bool:
        """Whether the queue went on in another folder after the backup. The links must have been restored."""
        last = self._last_ids()
        return last is not None and export.target_of(f"{self._home.root}/ids/{last.stop}") == _SKIPPED

    def _restore_links(self) -> None:
        home, links, last = self._home, self._manifest.links, self._last_ids()
        # First, so that an interruption cannot make the chain look whole.
        if last and not os.path.lexists(f"{home.root}/ids/{last.start}"):
            links = {f"ids/{last.stop}": (_SKIPPED, os.geteuid())} | links
        for name, (text, uid) in links.items():
            os.makedirs(os.path.dirname(path := f"{home.root}/{name}"), exist_ok=True)
            with suppress(FileExistsError):
                os.symlink(text, path)
                if owners.is_other(uid):
                    os.chown(path, uid, -1, follow_symlinks=False)

    def _restore_file(self, name: str, uid: int, replace: bool) -> None:
        source, path = f"{self._folder}/{name}", self._place_of(name)
        if name.startswith("submissions/"):
            if not os.path.lexists(folder := os.path.dirname(path)):
                with owners.filling(folder, uid):
                    shutil.move(source, path)
            return
        if name.startswith("accounting/"):
            # These only grow, and say what the outside world has been told. So a fuller one is the truer.
            replace = (rows := copies.count_rows(path)) is None or rows < (copies.count_rows(source) or 0)
        if replace:
            for suffix in *_BESIDE_A_DATABASE, "":
                self._put_aside(path + suffix)
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(source, "rb") as file:
                os.fsync(file.fileno())
            shutil.move(source, path)
            disk.sync_folder(os.path.dirname(path))

    def _place_of(self, name: str) -> str:
        """The queue may have a new name."""
        old = f"hosts/{self._manifest.instance}/"
        return (
            f"{self._home.local}/{name.removeprefix(old)}"
            if name.startswith(old)
            else f"{self._home.root}/{name}"
        )

    def _put_aside(self, path: str) -> None:
        if os.path.lexists(path):
            stamp = time.strftime("%Y%m%d-%H%M%S")
            self._kept = self._kept or tempfile.mkdtemp(prefix=f"replaced-{stamp}-", dir=self._home.root)
            shutil.move(path, f"{self._kept}/{os.path.basename(path)}")
