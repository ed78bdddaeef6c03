"""A backup: one ZIP file with the stores, the accounts, the audit log, and what waiting jobs need to start.

It is made beside the daemon and asks nothing of it. Logs, sandboxes and snapshots may be of any size, and are left out.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import stat
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from gpuce import __version__
from gpuce.home import FORMER_NAMES, Home
from gpuce.model.errors import Refused
from gpuce.model.job import Submission
from gpuce.model.users import user_name
from gpuce.store import copies, database, names, snapshots
from gpuce.system import disk, owners
from gpuce.targets.jobfiles import context_files

FORMAT = 1
_MANIFEST = "gpuce-backup.json"
_MAX_CONTEXT_BYTES = 64 << 20
# What reading a damaged ZIP file raises.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, RuntimeError
_WORD = r"[^/.\0][^/\0]*"
_PATH = re.compile(
    rf"hosts/{_WORD}/(store\.db|(audit|{FORMER_NAMES})/{_WORD})|accounting/\w+\.db|(ids|keys|exported)/\w+"
    r"|(jobs|submissions)/\d+/\d+(/context\.json(\.[0-9a-f]+)?)?"
)


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    store_format: int = database.FORMAT
    release: str = __version__
    made_at: float
    instance: str
    system: bool
    pretend: bool
    jobs: int = 0
    # The name of each uid that has jobs.
    users: dict[str, str] = {}
    # Paths are from the state folder. Each file's owner, and each link's text and owner.
    files: dict[str, int] = {}
    links: dict[str, tuple[str, int]] = {}


def make_backup(home: Home, path: str) -> Manifest:
    """An earlier backup at that path is replaced only once this one is whole."""
    if not os.path.exists(home.store):
        raise Refused(f"there is no queue in {home.root} to back up")
    if os.path.lexists(path) and not _is_backup(path):
        raise Refused(f"{path} exists and is no backup of gpuce's; name another file")
    folder = os.path.dirname(os.path.abspath(path))
    if not os.path.isdir(folder):
        raise Refused(f"there is no folder {folder}")
    manifest = Manifest(made_at=time.time(), instance=home.instance, system=home.system, pretend=home.pretend)
    with tempfile.TemporaryDirectory(prefix=".gpuce-", dir=folder) as scratch:
        with open(draft := f"{scratch}/draft", "wb", opener=_private) as file:
            with zipfile.ZipFile(
                file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
            ) as zipped:
                _Maker(home, manifest, zipped, scratch).add_all()
                zipped.writestr(_MANIFEST, json.dumps(msgspec.to_builtins(manifest)))
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, path)
    disk.sync_folder(folder)
    return manifest


@contextmanager
def unpacked(path: str, parent: str) -> Iterator[tuple[Manifest, str]]:
    """A folder in `parent` with all its files. A backup that is damaged or newer is refused."""
    with open(path, "rb") as file, tempfile.TemporaryDirectory(prefix=".restoring-", dir=parent) as folder:
        try:
            with zipfile.ZipFile(file) as zipped:
                manifest = _manifest_of(zipped, path)
                for name in manifest.files:
                    os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                    with zipped.open(name) as member, open(f"{folder}/{name}", "wb", opener=_private) as copy:
                        shutil.copyfileobj(member, copy)
        except (*_DAMAGE, msgspec.ValidationError, OSError) as error:
            if getattr(error, "errno", None) in disk.FULL:
                raise
            raise Refused(f"{path} is damaged, or is no backup of gpuce's: {error}") from None
        yield manifest, folder


class _Maker:
    def __init__(self, home: Home, manifest: Manifest, zipped: zipfile.ZipFile, scratch: str) -> None:
        self._home, self._manifest, self._zipped, self._scratch = home, manifest, zipped, scratch

    def add_all(self) -> None:
        """Each part comes before those that it rests on, so nothing is published whose run the backup lacks."""
        home = self._home
        accounts = self._found("accounting/*.db")
        for name in sorted(accounts, key=lambda name: ("published" not in name, "corrections" not in name)):
            copies.copy_accounts(f"{home.root}/{name}", copy := self._scratch_file())
            self._add_file(name, copy)
        for name in self._found("hosts/*/store.db"):
            path = f"{home.root}/{name}"
            copies.copy_store(
                path, copy := self._scratch_file(), path == home.store and snapshots.opens_in_place(path)
            )
            self._add_file(name, copy)
            self._manifest.jobs += copies.count_jobs(copy)
            for submission in copies.submissions_in(copy):
                self._add_submission(submission)
        for name in self._found("hosts/*/audit/*") + self._found(f"hosts/*/{FORMER_NAMES}/*"):
            with suppress(FileNotFoundError):  # The audit log has begun a new file.
                self._add_file(name, f"{home.root}/{name}")
        for ids, instance in names.given_out(home, 1):
            self._manifest.links[f"ids/{ids.start}"] = f"{len(ids)} {instance}", os.geteuid()
        for name in self._found("keys/*") + self._found("exported/*") + self._found("jobs/*/*"):
            self._add_link(name)

    def _add_submission(self, submission: Submission) -> None:
        home, uid = self._home, submission.owner.uid
        self._manifest.users[str(uid)] = user_name(uid)
        if self._add_link(os.path.relpath(home.submission_folder(submission.id), home.root)):
            return
        with owners.acting_as(uid):
            paths = context_files(submission, home)
        for path in paths:
            self._add_context(path, uid)

    def _add_context(self, path: str, uid: int) -> None:
        try:
            with owners.acting_as(uid), open(path, "rb", opener=_plain) as file:
                context = file.read(min(os.fstat(file.fileno()).st_size, _MAX_CONTEXT_BYTES))
        except OSError:
            return  # No job needs it any more, or its owner has put something else in its place.
        self._zipped.writestr(name := os.path.relpath(path, self._home.root), context)
        self._manifest.files[name] = uid

    def _add_file(self, name: str, path: str) -> None:
        self._zipped.write(path, name)
        self._manifest.files[name] = os.geteuid()

    def _add_link(self, name: str) -> bool:
        with suppress(OSError):
            path = f"{self._home.root}/{name}"
            self._manifest.links[name] = os.readlink(path), os.lstat(path).st_uid
        return name in self._manifest.links

    def _found(self, pattern: str) -> list[str]:
        return sorted(filter(_PATH.fullmatch, glob.glob(pattern, root_dir=self._home.root)))

    def _scratch_file(self) -> str:
        return f"{self._scratch}/{len(self._manifest.files)}.db"


def _manifest_of(zipped: zipfile.ZipFile, path: str) -> Manifest:
    fields = dict(json.loads(zipped.read(_MANIFEST)))
    formats = msgspec.convert([fields["format"], fields["store_format"]], tuple[int, int])
    if formats[0] > FORMAT or formats[1] > database.FORMAT:
        raise Refused(
            f"{path} was made by the newer gpuce {str(fields['release'])[:20]}, which has to restore it"
        )
    manifest = msgspec.convert(fields, Manifest)
    for name in *manifest.files, *manifest.links, f"hosts/{manifest.instance}/store.db":
        if not _PATH.fullmatch(name):
            raise ValueError(f"it has the path {name[:60]!r}")
    zipped.getinfo(f"hosts/{manifest.instance}/store.db")
    return manifest


def _is_backup(path: str) -> bool:
    with (
        suppress(*_DAMAGE, OSError),
        open(path, "rb", opener=_plain) as file,
        zipfile.ZipFile(file) as zipped,
    ):
        return _MANIFEST in zipped.namelist()
    return False


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _plain(path: str, flags: int) -> int:
    """An opener that follows no link, and waits for no pipe."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a plain file")
    return descriptor
