"""What of a project travels to a host, and warnings about what does not."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import iglob
from typing import NamedTuple

from gpuce.model.errors import Refused, TooLarge
from gpuce.model.units import format_size
from gpuce.workspace.freezing import aimed
from gpuce.workspace.layout import folders_above, is_environment, is_scratch, is_within, some_of
from gpuce.workspace.listing import MOST_BYTES, MOST_FILES, ProjectFiles
from gpuce.workspace.manifest import Manifest, Version, version_of
from gpuce.workspace.secrets import looks_secret

NO_EARLIER_FILES = (
    "it runs in its own copy of the project as that is now, and will not see what the jobs that it waits for write; "
    "pass files through a folder that is listed under `folders` in the host's settings, or run the steps as one job"
)

_FOLDER = Version(stat.S_IFDIR)
# Empty, these would tell a tool that something is installed.
_NOT_EVEN_EMPTY = ".git", "node_modules", ".egg-info", ".dist-info"
_MOST_EMPTY_FOLDERS = 1000


class Luggage(NamedTuple):
    # That of the copy's own folder.
    name: str
    manifest: Manifest
    # For a path, the files that may hold its content.
    places: Callable[[str], Sequence[str]]
    warnings: Sequence[str] = ()


def of_inputs(paths: Mapping[str, str]) -> Luggage:
    """For a sandbox, from the path for each name. With none, the copy is empty."""
    try:
        manifest = {name: version_of(os.path.realpath(path)) for name, path in paths.items()}
    except OSError as error:
        raise Refused(f"cannot read the input file {error.filename}: {error.strerror}") from None
    return Luggage("job", manifest, lambda name: [paths[name]])


def with_inputs(luggage: Luggage, paths: Mapping[str, str]) -> Luggage:
    """With more files at its top, such as a payload."""
    return luggage._replace(
        manifest=luggage.manifest | of_inputs(paths).manifest,
        places=lambda path: [paths[path]] if path in paths else luggage.places(path),
    )


def of_project(
    project: str,
    files: Manifest,
    named: Collection[str],
    folders: Collection[str],
    send: Sequence[str],
    frozen: str | None = None,
) -> Luggage:
    """`files` is what a snapshot would have, and `named` the paths in the command. Then come the host's settings."""
    replaced = {os.path.normpath(path) for path in folders}
    above_replaced = {above for path in replaced for above in folders_above(path)}

    def is_replaced(path: str) -> bool:
        return bool(replaced) and (path in replaced or not replaced.isdisjoint(folders_above(path)))

    manifest: Manifest = {}
    secrets, leaving = [], []
    for path, version in {**_asked_for(project, files, send), **files}.items():
        if is_replaced(path) or path in above_replaced:
            continue
        if looks_secret(path) and not stat.S_ISDIR(version.mode) and not _is_named(path, named, send):
            secrets.append(path)
        elif stat.S_ISLNK(version.mode):
            text = aimed(version.content, path, project)
            leaving += [path] * os.path.isabs(text)
            manifest[path] = version._replace(content=version.content if os.path.isabs(text) else text)
        else:
            manifest[path] = version._replace(stamp="")
    absent = [
        path
        for path in named
        if not (path in manifest or path in above_replaced or is_replaced(path))
        and not any(above in leaving for above in folders_above(path))
        and _holds_something(f"{project}/{path}")
    ]
    for path in _other_folders(project, files):
        if not (is_replaced(path) or looks_secret(path)):
            manifest.setdefault(path, _FOLDER)
    warnings = [
        template.format(some_of(sorted(paths)))
        for template, paths in {
            "not sent, since it looks like a secret: {}; if the job needs it, list it under `send` in the "
            "host's settings, and otherwise have git ignore it": secrets,
            "the command names {}, which git ignores or is an environment, so what it holds is not sent; if the "
            "job reads it, list it under `folders` or `send` in the host's settings": absent,
            "a link leads out of the project, and what it leads to is not sent: {}; unless the host has the same, "
            "list it under `folders` in the host's settings": leaving,
        }.items()
        if paths
    ]
    roots = [frozen, project] if frozen else [project]
    return Luggage(
        os.path.basename(project), manifest, lambda path: [f"{one}/{path}" for one in roots], warnings
    )


def outline_of(project: str, files: ProjectFiles) -> Manifest:
    """Its manifest, but that no file has been read."""
    outline = dict.fromkeys(files.folders, _FOLDER)
    for path in files.sizes:
        try:
            outline[path] = Version(stat.S_IFLNK, 0, os.readlink(f"{project}/{path}"))
        except OSError:
            outline[path] = Version(stat.S_IFREG)
    return outline


def _is_named(path: str, named: Collection[str], send: Sequence[str]) -> bool:
    """A pattern with no folder in it matches a name anywhere. Naming `config/` does not name a key in it."""
    places = [path, *folders_above(path)]
    return any(place in named and looks_secret(place) for place in places) or any(
        fnmatchcase(place, os.path.normpath(pattern)) or fnmatchcase(os.path.basename(place), pattern)
        for pattern in send
        for place in places
    )


def _asked_for(project: str, files: Manifest, send: Sequence[str]) -> Manifest:
    """What git ignores and `send` names. Nothing has frozen it, so it is as it is now."""
    found: dict[str, int] = {}
    links = {path for path, version in files.items() if not stat.S_ISDIR(version.mode)}
    for path in _matching(project, send):
        parts = path.split("/")
        is_inside = parts[0] not in ("", "..") and ".git" not in parts and not any(map(is_scratch, parts))
        if is_inside and path not in files and links.isdisjoint(folders_above(path)):
            found[path] = os.path.getsize(f"{project}/{path}")
            if len(found) > MOST_FILES:
                raise TooLarge(f"the host's setting `send` names more than {MOST_FILES:,} files")
    if (size := sum(found.values())) > MOST_BYTES:
        raise TooLarge(
            f"the host's setting `send` names {format_size(size)} that git ignores, and the limit is "
            f"{format_size(MOST_BYTES)}; copy that to the host once, and list it under `folders`"
        )
    try:
        return {path: version_of(os.path.realpath(f"{project}/{path}")) for path in found}
    except OSError as error:
        raise Refused(f"cannot read {error.filename}, which `send` names: {error.strerror}") from None


def _matching(project: str, patterns: Sequence[str]) -> Iterator[str]:
    """A link out of the project is followed only if a pattern is its very name."""
    for pattern in patterns:
        roots = [os.path.realpath(project), os.path.realpath(f"{project}/{pattern}")]
        for wider in pattern, f"{pattern}/**":
            for path in iglob(wider, root_dir=project, recursive=True, include_hidden=True):
                real = os.path.realpath(f"{project}/{path}")
                if os.path.isfile(real) and any(is_within(real, root) for root in roots):
                    yield os.path.normpath(path)


def _other_folders(project: str, files: Manifest) -> list[str]:
    """Those that are empty or ignored. A program that writes to `out/` here expects to find it there."""
    found: list[str] = []
    for folder in "", *(path for path, version in files.items() if stat.S_ISDIR(version.mode)):
        with suppress(OSError), os.scandir(f"{project}/{folder}") as entries:
            found += [
                path
                for entry in entries
                if entry.is_dir(follow_symlinks=False)
                and (path := os.path.join(folder, entry.name)) not in files
                and not (is_scratch(entry.name) or entry.name.endswith(_NOT_EVEN_EMPTY))
                and not is_environment(entry.path)
            ]
    return sorted(found, key=lambda path: (path.count("/"), path))[:_MOST_EMPTY_FOLDERS]


def _holds_something(path: str) -> bool:
    try:
        with os.scandir(path) as entries:
            return any(entries)
    except OSError:
        return os.path.exists(path)
