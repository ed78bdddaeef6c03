"""Bringing back what jobs wrote in a host's copy. It may be cut short, repeated, or done while they run.

A file here is replaced only if it is the one that was sent, or the one that this same copy gave last time.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import NamedTuple

from gpuce.api import copies
from gpuce.api.copies import WrittenPage
from gpuce.connections.base import Connection
from gpuce.connections.travel import parcels
from gpuce.connections.travel.guarding import guarded_paths
from gpuce.model.errors import GpuceError
from gpuce.system.localtext import for_daemon, from_daemon
from gpuce.workspace.freezing import sync_files
from gpuce.workspace.landing import Landing, can_land, check_room
from gpuce.workspace.layout import folders_above, some_of
from gpuce.workspace.manifest import Manifest, Version, read_note, write_note
from gpuce.workspace.returning import Returned
from gpuce.workspace.secrets import looks_secret

MOST_FILES = 1_000_000
_LONGEST_SHOWN = 200


class Destination(NamedTuple):
    folder: str
    # What the jobs were given, if the folder is their project. Any other is made, and gets all that it lacks.
    sent: Manifest | None = None


def fetch(
    connection: Connection, copy: str, destination: Destination, notes: str, job: int, is_last: bool = False
) -> Returned:
    """`notes` is a folder for this copy on this host alone. The paths are in full. No such copy is `NotFound`.

    `job` is the submission's first, which names the files that are kept beside others. If this `is_last`
    before the copy is discarded, no file can wait for the next time.
    """
    note = f"{notes}/" + hashlib.sha256(os.fsencode(os.path.realpath(destination.folder))).hexdigest()[:16]
    try:
        os.makedirs(notes, mode=0o700, exist_ok=True)
        with _locked(f"{note}.lock"):
            return _Fetcher(connection, copy, destination, note, job).fetch_all(is_last)
    except OSError as error:
        return Returned([], [], f"cannot bring job {job}'s files to {destination.folder}: {error.strerror}")


def discard(connection: Connection, copy: str) -> list[str]:
    """Returns warnings."""
    if (kept := connection.call(copies.DISCARD_COPY, {"copy": copy})) is None:
        return []
    return [f"what could not be brought back is kept on the host in {shown([kept])}, until you delete it"]


def kept_beside(places: dict[str, str], folder: str = "") -> list[str]:
    """Warnings about files that have got other names than their own."""
    by_cause: dict[str, list[str]] = {}
    for path in places:
        cause = (
            "so as not to replace what you have there"
            if os.path.lexists(os.path.join(folder, path))
            else "since programs act on that name, or its folder is not a plain one here"
        )
        by_cause.setdefault(cause, []).append(path)
    return [
        f"the job's {shown(paths)} {'is' if len(paths) == 1 else 'are'} kept as "
        f"{shown([places[path] for path in paths])}, {cause}"
        for cause, paths in by_cause.items()
    ]


def shown(names: list[str]) -> str:
    """Some names that a host has chosen, fit for a message."""
    return some_of(["".join(c if c.isprintable() else "?" for c in one[:_LONGEST_SHOWN]) for one in names])


class _Fetcher:
    def __init__(
        self, connection: Connection, copy: str, destination: Destination, note: str, job: int
    ) -> None:
        self._connection, self._copy, self._destination = connection, copy, destination
        self._note, self._drafts_note = f"{note}.json", f"{note}.drafts.json"
        draft = hashlib.sha256(os.fsencode(note)).hexdigest()[:8]
        self._landing = Landing(
            destination.folder, f".gpuce-{job}", guarded_paths(destination.folder, connection.environ), draft
        )
        # For each path, the version that came last, and the place and version of the last that was put here.
        known = read_note(self._note)
        self._seen = {path: Version(*fields) for path, fields in known.get("seen", {}).items()}
        self._placed = {path: (one[0], Version(*one[1])) for path, one in known.get("placed", {}).items()}
        # Those that a cut may have left in the project. They are kept until a fetch gets to its end.
        self._drafts: list[str] = read_note(self._drafts_note).get("drafts", [])
        self._arrived: dict[str, str] = {}
        self._left: list[str] = []
        self._restless: list[str] = []
        self._failed: dict[str, str | None] = {}

    def fetch_all(self, is_last: bool) -> Returned:
        before = dict(self._seen)
        try:
            for page in self._pages():
                self._fetch(self._wanted(page))
        finally:
            if self._seen != before:
                self._note_what_came()
        for draft in *self._drafts, self._drafts_note:
            with suppress(OSError):
                os.unlink(draft)
        while is_last and self._restless:
            self._failed[self._restless.pop()] = "something on the host is still writing to it"
        paths = [os.path.join(self._destination.folder, place) for place in self._arrived.values()]
        return Returned(paths, self._warnings(), self._problem())

    def _note_what_came(self) -> None:
        """Only once it is on the disk, since it is then never asked for again, and the host's may be deleted."""
        folder = self._destination.folder
        places = {one for place in self._arrived.values() for one in (place, *folders_above(place), ".")}
        sync_files(folder, (f"{folder}/{place}" for place in places))
        with suppress(OSError):  # The files are safe, and the next look will find them the same.
            write_note(self._note, {"seen": self._seen, "placed": self._placed})

    def _pages(self) -> Iterator[WrittenPage]:
        after, count = "", 0
        while True:
            page = self._connection.call(copies.LIST_WRITTEN, {"copy": self._copy, "after": after})
            if (count := count + max(len(page["files"]), 1000)) > MOST_FILES:
                raise GpuceError(f"the jobs wrote over {MOST_FILES:,} files; pack them with tar on the host")
            yield page
            if page["next"] is None:
                return
            after = page["next"]

    def _wanted(self, page: WrittenPage) -> Manifest:
        self._left += page["left"][:10]
        self._failed |= dict.fromkeys(page["unreadable"][:10], "it cannot be read on the host")
        wanted = {}
        for file in page["files"]:
            mode = stat.S_IFREG | file["mode"] & 0o777
            version = Version(mode, file["size"], file["content"], "", file["written"])
            if not (version.size >= 0 and re.fullmatch("[0-9a-f]{64}", version.content)):
                self._failed[file["path"]] = "the host describes it wrongly"
            elif not can_land(file["path"]):
                self._left.append(file["path"])
            # What has been deleted from the project stays away, until a job writes it again.
            elif (
                self._seen.get(path := from_daemon(file["path"])) != version or self._destination.sent is None
            ):
                wanted[path] = version
        if wanted and self._destination.sent is None:
            os.makedirs(self._destination.folder, exist_ok=True)
        return wanted

    def _fetch(self, wanted: Manifest) -> None:
        # For each that is to come, how much of it has come before.
        held: dict[str, int] = {}
        for path, version in wanted.items():
            with self._trying(path):
                if self._landing.find(path, version):
                    # It may be another host's result, so that gives no right to replace it later.
                    self._seen[path] = version
                else:
                    start = self._landing.held(path, version)
                    check_room(self._destination.folder, version.size - start)
                    held[path] = start
        self._note_drafts(self._landing.draft_of(path, wanted[path]) for path in held)
        pieces = self._pieces((path, start, wanted[path].size) for path, start in held.items())
        for path, group in groupby(pieces, lambda pair: pair[0]):
            with self._trying(path):
                self._put(path, wanted[path], (data for _, data in group), held[path])

    def _note_drafts(self, coming: Iterable[str]) -> None:
        if drafts := list(coming):
            self._drafts = [*filter(os.path.lexists, self._drafts), *drafts]
            with suppress(OSError):  # The files matter more, and may be for another disk.
                write_note(self._drafts_note, {"drafts": self._drafts})

    def _put(self, path: str, version: Version, pieces: Iterable[bytes], held: int) -> None:
        if place := self._landing.put(path, version, pieces, partial(self._may_replace, path), held):
            self._seen[path], self._placed[path], self._arrived[path] = version, (place, version), place
        else:
            self._restless.append(path)

    def _pieces(self, files: Iterable[tuple[str, int, int]]) -> Iterator[tuple[str, bytes]]:
        """Each with its file's path."""
        for pieces in parcels.cut(files):
            asked = [(for_daemon(path), offset, length, size) for path, offset, length, size in pieces]
            parcel = self._connection.call(copies.READ_WRITTEN, {"copy": self._copy, "pieces": asked})
            yield from ((piece[0], data) for piece, data in parcels.unpack(pieces, parcel["data"]))

    @contextmanager
    def _trying(self, path: str) -> Iterator[None]:
        """One file's trouble must not keep the others back."""
        try:
            yield
        except OSError as error:
            self._failed[path] = error.strerror

    def _may_replace(self, path: str, place: str, there: os.stat_result) -> bool:
        last, known = self._placed.get(path, (None, None))
        if last != place:
            # A secret may have stayed at home, and then the job's file is no later version of it.
            known = (
                (self._destination.sent or {}).get(path) if place == path and not looks_secret(path) else None
            )
        with suppress(PermissionError):
            return known is not None and known.is_at(f"{self._destination.folder}/{place}", there)
        return False

    def _warnings(self) -> list[str]:
        kept = {path: place for path, place in self._arrived.items() if place != path}
        warnings = kept_beside(kept, self._destination.folder)
        if self._restless:
            warnings.append(f"{shown(self._restless)} changed on the way, and will come back next time")
        if self._left:
            warnings.append(
                f"not brought back: {shown(self._left)}; only plain files in the project come, and none of an "
                "environment or of git's"
            )
        return warnings

    def _problem(self) -> str | None:
        if not self._failed:
            return None
        why = next(iter(self._failed.values()))
        return (
            f"cannot bring {shown(list(self._failed))} to {self._destination.folder}: {why}. "
            "The host keeps the job's files, and `gpuce output` tries again. To give some up, delete them there"
        )


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Unlike a snapshot's, it also keeps out the other threads of this process."""
    with open(path, "ab") as file:
        with suppress(OSError):  # Some file systems have none.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
