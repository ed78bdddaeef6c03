"""The private copies of projects on a host. Each is a workspace, and appears whole or not at all.

WORKDIR/contents/            see `contents`
WORKDIR/copies/NAME/         a workspace, whose notes also have each request that was made in it
WORKDIR/copies/kept-NAME-*/  what jobs wrote in a discarded copy and could not travel; only its owner deletes it
STATE/work/copies/NAME       a link to that, if WORKDIR is not STATE/work, so that a change of the setting loses no copy
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from gpuce.agent.written import only_here
from gpuce.api.agent import HostSetup
from gpuce.api.copies import COPY_NAME, CopyOrder, FileParcel, MissingContents
from gpuce.connections.travel.contents import DAY, ContentLost, ContentStore
from gpuce.connections.travel.places import own_state_folder
from gpuce.model.errors import GpuceError, NotFound, Refused
from gpuce.model.payloads import PAYLOAD
from gpuce.model.sandbox import is_plain_path
from gpuce.system import disk
from gpuce.workspace.freezing import sync_copy
from gpuce.workspace.layout import DRAFT, Workspace, folders_above
from gpuce.workspace.manifest import Manifest, Version, as_manifest, read_note, trusted_stamp
from gpuce.workspace.returning import unlock_folders

# Among a workspace's notes.
REQUESTS = "requests"
_DAYS_UNCLAIMED = 7


class Copies:
    def __init__(self, setup: HostSetup, environ: Mapping[str, str]) -> None:
        self._folders, self._environ = setup["folders"], environ
        usual = f"{own_state_folder(environ)}/work"
        self._workdir = self._on_host(setup["workdir"]) if setup["workdir"] else usual
        self._index, self._copies = f"{usual}/copies", f"{self._workdir}/copies"
        self._store = ContentStore(f"{self._workdir}/contents")

    def find(self, copy: str) -> Workspace:
        if not re.fullmatch(COPY_NAME, copy):
            raise Refused(f"{copy[:70]!r} is not the name of a copy")
        link = f"{self._index}/{copy}"
        folder = os.readlink(link) if os.path.islink(link) else link
        # A purge takes `NotFound` to mean that there is nothing to lose.
        if folder != link and not os.path.isdir(os.path.dirname(folder)):
            raise GpuceError(
                f"the host cannot see {folder}, whose disk may not be mounted; if it has gone, delete {link} there"
            )
        if not os.path.isdir(folder):
            raise NotFound(f"the copy of the project, {folder}, is not on the host")
        if "name" not in (note := read_note(f"{folder}/notes/copy.json")):
            raise GpuceError(
                f"{folder} on the host has lost its notes; take what you need from it, and delete it"
            )
        return Workspace(note["name"], folder)

    def store(self, parcel: FileParcel) -> None:
        with self._writing():
            self._store.add(parcel)

    def make(self, order: CopyOrder) -> MissingContents:
        with suppress(NotFound):
            folder = self.find(order["copy"]).folder
            with suppress(OSError):
                os.utime(folder)  # So that it is not cleared away as unclaimed just now.
            return {"missing": {}}
        links = self.folder_links()
        with self._writing():
            self._store.add(order)
            while not (missing := self._store.missing(order["listing"])):
                needed = order["listing"]
                try:
                    parts = [as_manifest(json.loads(self._store.read(part))) for part in order["listing"]]
                    manifest = {path: version for part in parts for path, version in part.items()}
                    needed = [one.content for one in manifest.values() if stat.S_ISREG(one.mode)]
                    if not (missing := self._store.missing(needed)):
                        self._build(order["copy"], order["name"], manifest, links)
                        if PAYLOAD in manifest:
                            self._store.drop(manifest[PAYLOAD].content)  # It is to go with its job.
                    break
                except ContentLost:
                    # A power failure spoils many at once.
                    self._store.drop_spoilt(needed)
        return {"missing": missing}

    def folder_links(self) -> dict[str, str]:
        """The setting `folders`, checked."""
        links = {}
        for name, place in self._folders.items():
            if not is_plain_path(path := os.path.normpath(name)):
                raise Refused(f"folders: {name!r} is not a path within the project, such as `data`")
            links[path] = self._on_host(place)
            if not os.path.exists(links[path]):
                raise Refused(f"folders: the host has no {links[path]}, which is to be the project's {path}")
        for path in links:
            for above in links.keys() & folders_above(path):
                raise Refused(f"folders: {path} lies in {above}, which is the host's already; leave one out")
        return links

    def discard(self, copy: str) -> str | None:
        """Returns the folder in which some of it is kept, if any is."""
        kept = None
        with suppress(NotFound):
            if paths := only_here(workspace := self.find(copy)):
                kept = _keep_only(workspace, paths)
            else:
                _delete(workspace.folder)
        if os.path.islink(link := f"{self._index}/{copy}"):
            os.unlink(link)
        return kept

    def clear_up(self) -> None:
        """Once a day, deletes unused contents, what was cut short, and copies in which no job was ever queued."""
        with suppress(OSError):
            if os.path.exists(mark := f"{self._workdir}/cleared") and _days_old(mark) < 1:
                return
            self._store.clear_unused()
            for name in os.listdir(self._copies):
                with suppress(OSError, GpuceError):
                    folder = f"{self._copies}/{name}"
                    if name.startswith(DRAFT):
                        if _days_old(folder) > 1:
                            _delete(folder)
                    elif _days_old(folder) > _DAYS_UNCLAIMED and not os.listdir(f"{folder}/notes/{REQUESTS}"):
                        self.discard(name)
            disk.write_json(mark, None)

    def _build(self, copy: str, name: str, manifest: Manifest, links: dict[str, str]) -> None:
        for path in name, *manifest:
            if not is_plain_path(path):
                raise Refused(f"the project's {path[:200]!r} is too deep to be sent, or is not a file's name")
        for folder in self._index, self._copies:
            os.makedirs(os.path.dirname(folder), mode=0o700, exist_ok=True)
            os.makedirs(folder, mode=0o700, exist_ok=True)
        draft, final = Workspace(name, _draft_in(self._copies)), f"{self._copies}/{copy}"
        try:
            os.mkdir(draft.folder, 0o700)
            self._fill(draft, manifest | {path: Version(stat.S_IFLNK, 0, to) for path, to in links.items()})
            sync_copy(draft.folder)
            try:
                os.rename(draft.folder, final)
            except OSError as error:
                # Another agent has made it meanwhile.
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise
        finally:
            _delete(draft.folder)
        disk.sync_folder(self._copies)
        if not os.path.samefile(self._index, self._copies):
            os.symlink(final, link := _draft_in(self._index))
            os.rename(link, f"{self._index}/{copy}")
            disk.sync_folder(self._index)

    def _fill(self, draft: Workspace, manifest: Manifest) -> None:
        os.makedirs(draft.copy)
        os.makedirs(draft.note(REQUESTS))
        # Every folder comes first, so nothing can be written through a link.
        folders = {above: Version(stat.S_IFDIR) for path in manifest for above in folders_above(path)}
        made = folders | manifest
        for path in sorted(folders.keys() | (path for path in made if stat.S_ISDIR(made[path].mode))):
            os.mkdir(draft.own(path))
        for path, version in manifest.items():
            if stat.S_ISLNK(version.mode):
                os.symlink(version.content, draft.own(path))
            elif stat.S_ISREG(version.mode):
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                file = os.open(draft.own(path), flags, version.mode & 0o777 | 0o600)
                try:
                    self._store.copy(version.content, file)
                    # Clusters clear their scratch disks of files that have not been read for long.
                    os.utime(file, ns=(time.time_ns(), version.written))
                    made[path] = version._replace(stamp=trusted_stamp(os.fstat(file)))
                finally:
                    os.close(file)
        disk.write_json(draft.note("manifest.json"), made)
        disk.write_json(draft.note("copy.json"), {"name": draft.project})

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "name another folder as `workdir` in the host's settings"
            if error.errno in disk.FULL:
                # Those of the last day may be what is being sent.
                self._store.clear_unused(days=2)
                remedy = f"`gpuce purge` deletes the copies of ended jobs, or {remedy}"
            raise GpuceError(
                f"cannot put the project into {self._workdir} on the host: {error.strerror}; {remedy}"
            ) from None

    def _on_host(self, path: str) -> str:
        """It may have `~` and the login's variables, and is taken from the home folder."""

        def value(match: re.Match[str]) -> str:
            if (name := match[1] or match[2]) not in self._environ:
                raise Refused(f"the host's settings name {path}, and a login there does not set {name}")
            return self._environ[name]

        home = self._environ.get("HOME") or os.path.expanduser("~")
        expanded = re.sub(r"\$(?:(\w+)|\{(\w+)\})", value, re.sub(r"^~(?=/|$)", ".", path))
        return os.path.normpath(os.path.join(home, os.path.expanduser(expanded)))


def _draft_in(folder: str) -> str:
    return f"{folder}/{DRAFT}{os.urandom(8).hex()}"


def _days_old(path: str) -> float:
    return (time.time() - os.lstat(path).st_mtime) / DAY


def _keep_only(workspace: Workspace, paths: list[str]) -> str:
    """Returns where they are now. It needs no room on the disk, so a purge can make some."""
    above, name = os.path.split(workspace.folder)
    kept = workspace._replace(folder=_renamed(workspace.folder, f"{above}/kept-{name}-{os.urandom(2).hex()}"))
    unlock_folders(kept)
    wanted = {os.path.relpath(kept.own(path), kept.folder) for path in paths}
    leading = {"", *(folder for path in wanted for folder in folders_above(path))} - wanted
    for folder in leading:
        with suppress(OSError):
            for entry in list(os.scandir(f"{kept.folder}/{folder}")):
                if (path := os.path.join(folder, entry.name)) not in wanted and path not in leading:
                    (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    return kept.folder


def _delete(folder: str) -> None:
    """It goes at once, so that no part of it is taken for a copy. What cannot go yet is cleared up later."""
    folder = _renamed(folder, _draft_in(os.path.dirname(folder)))
    unlock_folders(Workspace("", folder))
    shutil.rmtree(folder, ignore_errors=True)


def _renamed(folder: str, new: str) -> str:
    """On a full disk it may have to keep its name."""
    with suppress(OSError):
        os.rename(folder, new)
        return new
    return folder
