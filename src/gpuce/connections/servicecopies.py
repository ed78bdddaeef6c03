"""A submission's copy of its project, for a site's service, which keeps none. It stays on this machine until a purge.

Each batch uploads it, and what the jobs wrote in their sandboxes is gathered beside it.

contents/, manifest.json   the copy
batches/KEY                the ids that a batch's jobs have here
results/, results.json     what has been gathered
"""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Iterator
from typing import BinaryIO, TypedDict
from urllib.parse import quote, unquote

from gpuce.api import calls
from gpuce.api.copies import COPY_NAME, CopyOrder, FileParcel, MissingContents, WrittenFile, WrittenPage
from gpuce.connections.base import Connection
from gpuce.connections.travel import parcels
from gpuce.connections.travel.contents import ContentStore
from gpuce.connections.travel.sandboxes import gather
from gpuce.model.errors import NotFound, Refused
from gpuce.model.ids import to_ranges
from gpuce.model.payloads import PAYLOAD
from gpuce.model.states import FINAL
from gpuce.system import disk
from gpuce.workspace.freezing import sync_copy
from gpuce.workspace.manifest import Manifest, as_manifest, read_note, version_of
from gpuce.workspace.returning import kept_names

# Ranges of ids. A URL is limited.
_MOST_IN_A_QUERY = 100
_TAR_TYPES = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE, stat.S_IFREG: tarfile.REGTYPE}


class _Result(TypedDict):
    file: WrittenFile
    # The job that wrote it, and where it is kept within `results/`.
    job: int
    kept: str


class _Results(TypedDict):
    # The site's ids of the jobs that have been gathered.
    gathered: list[int]
    by_path: dict[str, _Result]


class KeptCopy:
    def __init__(self, root: str, copy: str) -> None:
        if not re.fullmatch(COPY_NAME, copy):
            raise Refused(f"{copy[:70]!r} is not the name of a copy")
        self._folder = f"{root}/{copy}"
        self._store = ContentStore(f"{self._folder}/contents")

    def manifest(self) -> Manifest:
        if (note := disk.read_json(f"{self._folder}/manifest.json", 1 << 30)) is None:
            raise NotFound(f"the copy of the project, {self._folder}, has gone")
        return as_manifest(note)

    def make(self, order: CopyOrder) -> MissingContents:
        if os.path.exists(note := f"{self._folder}/manifest.json"):
            return {"missing": {}}
        for folder in self._folder, f"{self._folder}/batches":
            os.makedirs(folder, mode=0o700, exist_ok=True)
        self._store.add(order)
        if missing := self._missing(order["listing"]):
            return {"missing": missing}
        manifest: Manifest = {}
        for part in order["listing"]:
            manifest |= as_manifest(json.loads(self._store.read(part)))
        if not (
            missing := self._missing([one.content for one in manifest.values() if stat.S_ISREG(one.mode)])
        ):
            sync_copy(self._folder)
            disk.write_json(note, manifest, durable=True)
        return {"missing": missing}

    def store(self, parcel: FileParcel) -> None:
        self._store.add(parcel)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def open(self, content: str) -> BinaryIO:
        return open(f"{self._folder}/contents/{content}", "rb")

    def pack(self, archive: BinaryIO) -> None:
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=3) as members:
            for path, version in sorted(self.manifest().items()):
                if path == PAYLOAD:
                    continue  # It is uploaded by itself.
                member = tarfile.TarInfo(path)
                member.type, member.mode = _TAR_TYPES[stat.S_IFMT(version.mode)], version.mode & 0o777
                member.mtime = version.written // 10**9
                if member.isreg():
                    member.size = version.size
                    with self.open(version.content) as file:
                        members.addfile(member, file)
                else:
                    member.linkname = version.content
                    members.addfile(member)
        archive.flush()

    def note_batch(self, key: str, ids: list[int]) -> None:
        disk.write_json(f"{self._folder}/batches/{quote(key, safe='')}", ids, durable=True)

    def written(self, connection: Connection) -> WrittenPage:
        """What the jobs that have ended wrote. Each is fetched from the site once."""
        sent, results = self.manifest(), self._results()
        try:
            for there, job in self._ended(connection, set(results["gathered"])):
                shutil.rmtree(folder := f"{self._folder}/results/{there}", ignore_errors=True)
                os.makedirs(folder)
                for path in gather(connection, there, folder):
                    mode, size, content, _, written = version_of(f"{folder}/{path}")
                    if path not in sent or sent[path].content != content:
                        file = WrittenFile(path=path, mode=mode, size=size, content=content, written=written)
                        _add(results["by_path"], {"file": file, "job": job, "kept": f"{there}/{path}"})
                results["gathered"].append(there)
        finally:
            disk.write_json(f"{self._folder}/results.json", results)
        files = [result["file"] for _, result in sorted(results["by_path"].items())]
        return {"files": files, "left": [], "unreadable": [], "next": None}

    def read(self, pieces: list[parcels.Piece]) -> FileParcel:
        self.manifest()
        by_path = self._results()["by_path"]

        def part(path: str, start: int, length: int) -> bytes:
            with open(f"{self._folder}/results/{by_path[path]['kept']}", "rb") as file:
                return os.pread(file.fileno(), length, start)

        return parcels.pack(pieces, (part(*piece[:3]) for piece in pieces))

    def _missing(self, contents: list[str]) -> dict[str, int]:
        if not self._store.missing(contents):
            self._store.drop_spoilt(set(contents))
        return self._store.missing(contents)

    def _results(self) -> _Results:
        note = read_note(f"{self._folder}/results.json")
        return {"gathered": note.get("gathered", []), "by_path": note.get("by_path", {})}

    def _ended(self, connection: Connection, passed: set[int]) -> Iterator[tuple[int, int]]:
        """The id there and the id here of each other job that has run, the oldest first."""
        folder = f"{self._folder}/batches"
        ids = {unquote(name): disk.read_json(f"{folder}/{name}") or [] for name in os.listdir(folder)}
        # A key finds the right jobs even if the site has lost its queue, and has given their ids to others.
        news = connection.call(calls.FOLLOW, {"keys": list(ids), "jobs": [], "cursor": None, "timeout": 0})
        for key, batch in sorted(news["batches"].items(), key=lambda pair: pair[1]["id"]):
            ours = dict(enumerate(ids.get(key, ()), batch["id"]))
            if len(words := to_ranges(ours.keys() - passed)) > _MOST_IN_A_QUERY:
                words = [f"sweep:{batch['id']}"]
            for job in connection.every_job(calls.job_filter(words), strict=False):
                there = job["id"]
                if there in ours and there not in passed and job["state"] in FINAL and job["started_at"]:
                    yield there, ours[there]


def _add(by_path: dict[str, _Result], new: _Result) -> None:
    """Jobs there share no folder, so no job's file is a later version of another job's, and both are kept."""
    file, first = new["file"], by_path.get(new["file"]["path"])
    if first and first["job"] != new["job"]:
        if first["file"]["content"] == file["content"]:
            return
        folder, name = os.path.split(file["path"])
        file["path"] = os.path.join(folder, next(kept_names(name, f".gpuce-{new['job']}")))
    by_path[file["path"]] = new
