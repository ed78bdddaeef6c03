"""The site's last good settings, which its daemon publishes for the commands and private queues on its machine."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from gpuce.home import SITE_LINK, SYSTEM_LINK, Home
from gpuce.system import disk

# What each file held, by its path. Whoever uses a table checks it, as they would the file.
Files = dict[str, dict[str, object]]

_NAME = "good-settings.json"


def publish(home: Home, files: Files) -> None:
    """Nobody may read the copy who may not read the files, since default variables may be secrets. It blocks."""
    mode, groups = 0o644, set()
    for path in files:
        with suppress(FileNotFoundError):
            status, folder = os.stat(path), os.stat(os.path.dirname(os.path.realpath(path)))
            mode &= status.st_mode if folder.st_mode & 0o001 else 0o600
            groups.add(status.st_gid)
    if len(groups) > 1 and not mode & 0o004:
        mode = 0o600
    copy = f"{home.base}/{_NAME}"
    disk.write_json(copy, json.loads(json.dumps(files, default=str)))
    os.chown(copy, -1, min(groups, default=-1))
    os.chmod(copy, mode | 0o600)


def published(environ: Mapping[str, str]) -> Files | None:
    """None if this machine has no system daemon, or its settings are not for this user to read. It blocks."""
    for folder in filter(None, (environ.get("GPUCE_SYSTEM"), SYSTEM_LINK, SITE_LINK)):
        with suppress(OSError, msgspec.ValidationError):
            if files := disk.read_json(f"{folder}/{_NAME}"):
                return msgspec.convert(files, Files)
    return None


def complaint(fault: object) -> str:
    return f"the site keeps to its last good settings until this is put right: {fault}"
