"""Batch jobs' folders on a site's export, where root may have no rights at all.

The export is root's and sticky, as /tmp is. Each user gets a folder there, which is made as that user under a name
that nobody could guess, so nobody can make it first or swap it. In the state folder, which only root can write, a
link stands in the place of each folder that is on the export. So only what is sent to a node needs the real paths.

These block.
"""

from __future__ import annotations

import os
import secrets
import stat
from contextlib import suppress

from gpuce.model.errors import GpuceError
from gpuce.system import owners


def prepare(export: str) -> None:
    """Makes it where root can."""
    with suppress(OSError):
        os.mkdir(export, 0o700)
        if os.stat(export).st_uid == 0:
            os.chmod(export, 0o1777)
        else:
            os.rmdir(export)
    check(export)


def check(export: str) -> None:
    try:
        found = os.stat(export)
    except OSError as error:
        fault = f"cannot be used: {error.strerror}"
    else:
        if found.st_uid == 0 and stat.S_ISDIR(found.st_mode) and found.st_mode & 0o1113 == 0o1113:
            return
        fault = "must be root's and have the mode 1777, so that each user can make a folder and none can move another's"
    raise GpuceError(
        f"the site's shared_folder {export} {fault}. If it is exported with root_squash, an administrator must "
        "run `install -d -o root -m 1777 FOLDER` for it on the file server"
    )


def own_folder(export: str, link: str, uid: int) -> str:
    """The user's folder, which `link` remembers. One that has gone is replaced, since its name is no secret."""
    with owners.acting_as(uid):
        if (folder := target_of(link)) and os.path.dirname(folder) == export and is_own(folder, uid):
            check(export)
            return folder
        # It is not made here: while the export is not mounted, it would be made where no node sees it.
        check(export)
        os.mkdir(folder := f"{export}/{uid}.{secrets.token_hex(8)}", 0o700)
        if not is_own(folder, uid):
            os.rmdir(folder)
            raise GpuceError(
                f"the file server of {export} does not let {owners.account(uid).name} own files, "
                "as with root_squash; submit batch jobs as another user"
            )
    _link(folder, link, uid)
    return folder


def provide(path: str, own: str, uid: int) -> None:
    """Makes the state folder's KIND/SHARD/ID a link to the same in the user's own folder."""
    target = os.path.join(own, *path.split("/")[-3:])
    _link(target, path, uid)
    with owners.acting_as(uid):
        os.makedirs(target, 0o700, exist_ok=True)


def holder(path: str, uid: int) -> str | None:
    """For a path from `provide`: the user's own folder. None for a path that is no link."""
    if (target := target_of(path)) is None:
        return None
    own = target.rsplit("/", 3)[0]
    with owners.acting_as(uid):
        if not is_own(own, uid):
            raise GpuceError(f"{own}, which held the job's files, has been removed")
    return own


def as_nodes_see(state: str, own: str, path: str) -> str:
    """A path of a job whose files are in `own`. It needs no look at the disk."""
    for kind in "submissions", "jobs":
        if path.startswith(f"{state}/{kind}/"):
            return own + path.removeprefix(state)
    return path


def remove_folder(path: str, uid: int) -> None:
    """A user's folder, whether it is in the state folder or on the export."""
    if (target := target_of(path)) is None:
        owners.remove_folder(path, uid)
        return
    with suppress(GpuceError):
        holder(path, uid)
        owners.remove_tree(target, uid)
    with owners.acting_as(os.geteuid()), suppress(FileNotFoundError):
        os.unlink(path)


def target_of(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None


def is_own(folder: str, uid: int) -> bool:
    try:
        found = os.lstat(folder)
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == uid


def _link(target: str, path: str, uid: int) -> None:
    """It is the user's in name only, to show whose folder it stands for."""
    with owners.acting_as(os.geteuid()):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, draft := f"{path}.{secrets.token_hex(4)}")
        os.chown(draft, uid, -1, follow_symlinks=False)
        os.replace(draft, path)
