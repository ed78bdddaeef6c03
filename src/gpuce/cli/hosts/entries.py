"""The hosts in the settings. Writing them leaves the rest of the user's file as it is, comments and all."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from gpuce import settings
from gpuce.formats.toml import parse_toml
from gpuce.home import user_settings_file
from gpuce.model.errors import GpuceError, Refused, suggestion
from gpuce.targets.host.settings import HostSettings

KIND = "host"


def user_file() -> str:
    return user_settings_file(os.environ)


def target_tables() -> dict[str, dict[str, Any]]:
    """The site's too. The user's file need not exist yet, even if GPUCE_CONFIG names it."""
    return settings.convert(settings.read_tables(user_file()), settings.Settings).targets


def hosts() -> dict[str, HostSettings]:
    return {
        name: checked(name, table) for name, table in target_tables().items() if table.get("kind") == KIND
    }


def host(name: str) -> HostSettings:
    tables = {name: table for name, table in target_tables().items() if table.get("kind") == KIND}
    if name not in tables:
        raise Refused(
            f"there is no host {name!r}{suggestion(name, tables) or '; `gpuce host ls` shows them'}"
        )
    return checked(name, tables[name])


def checked(name: str, table: dict[str, Any]) -> HostSettings:
    return settings.convert(settings.own_keys(table), HostSettings, f"targets.{name}.")


def is_users_own(name: str) -> bool:
    return name in settings.read_table(user_file()).get("targets", {})


def write(name: str, keys: dict[str, str]) -> None:
    """Sets these keys of the host's table, and leaves its others."""
    with _locked() as (path, text):
        document: Any = tomlkit.parse(text)
        targets = document.get("targets", {})
        if name in targets or isinstance(targets, InlineTable):
            if name not in targets:
                targets[name] = tomlkit.inline_table()
            for key, value in keys.items():
                if targets[name].get(key) != value:
                    targets[name][key] = value
            edited = document.as_string()
        else:
            # At the end, since tomlkit would put it between another table and the comment above that.
            gap = "" if not text or text.endswith("\n\n") else "\n" if text.endswith("\n") else "\n\n"
            edited = text + gap + tomlkit.dumps({"targets": {name: keys}})
        meant = parse_toml(text, path)
        meant.setdefault("targets", {}).setdefault(name, {}).update(keys)
        if edited != text:
            _save(
                path,
                edited,
                meant,
                f"set {', '.join(tomlkit.dumps(keys).splitlines())} under [targets.{name}]",
            )


def delete(name: str) -> None:
    with _locked() as (path, text):
        document: Any = tomlkit.parse(text)
        meant = parse_toml(text, path)
        if meant.get("targets", {}).pop(name, None) is None:
            return
        del document["targets"][name]
        edited = _with_trailing_comments(text, document.as_string())
        _save(path, edited, meant, f"remove [targets.{name}]")


def _with_trailing_comments(before: str, after: str) -> str:
    """tomlkit takes the comments above a table for the end of the one before, and removes them with that."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines: list[str] = []
    for change, start, stop, new_start, new_stop in SequenceMatcher(None, old, new, False).get_opcodes():
        if change == "delete":
            trailing = takewhile(lambda line: line.lstrip()[:1] in ("", "#"), reversed(old[start:stop]))
            lines += dropwhile(str.isspace, reversed(list(trailing)))
        lines += new[new_start:new_stop]
    return "".join(lines)


@contextmanager
def _locked() -> Iterator[tuple[str, str]]:
    """The file and its text. Several hosts may be added at once, and the file may be a link to the real one."""
    path = os.path.realpath(user_file())
    os.makedirs(os.path.dirname(path), exist_ok=True)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield path, Path(path).read_bytes().decode("utf-8-sig") if os.path.exists(path) else ""
    finally:
        os.close(folder)


def _save(path: str, text: str, meant: dict[str, Any], by_hand: str) -> None:
    """Only if it reads back as it was meant to. The file is replaced whole."""
    try:
        found: dict[str, Any] = {"targets": {}} | parse_toml(text, path)
    except Refused:
        found = {}
    if found != {"targets": {}} | meant:
        raise GpuceError(f"cannot edit {path} as it is laid out. Please {by_hand} there")
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        with suppress(OSError):
            os.unlink(draft)
        raise GpuceError(f"cannot write {path}: {error.strerror}. Please {by_hand} there") from None
