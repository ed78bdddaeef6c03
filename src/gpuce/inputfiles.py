"""The submitter's side of a sandbox's inputs: from the paths that were typed to each file and its name there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice

from gpuce.formats.jdlfiles import name_of
from gpuce.model.errors import Refused
from gpuce.model.patterns import files_in, matches
from gpuce.model.sandbox import scheme_of

# Each is listed in the job's record, and copied again for every attempt.
_MAX_FOLDER_FILES = 10_000


def typed_inputs(words: list[str], cwd: str) -> Iterator[tuple[str, str]]:
    """One file lands under its bare name. A folder, and what a pattern matches, keep their paths."""
    for word in map(os.path.expanduser, words):
        found = [] if scheme_of(word) else matches(cwd, word)
        if not found or (found == [word] and not os.path.isdir(os.path.join(cwd, word))):
            yield name_of(word), word
            continue
        if found != [word]:
            # If it matches nothing but empty folders, those are refused by name.
            found = [path for path in found if not _has_no_files(os.path.join(cwd, path))] or found
        start = cwd
        if os.path.normpath(word).split("/")[0] in ("", ".."):
            # A path from elsewhere is kept from the folder's own name, or from the first wildcard.
            first_wildcard = word if found == [word] else re.sub(r"(?s)[*?\[].*", "*", word)
            start = os.path.dirname(os.path.abspath(os.path.join(cwd, first_wildcard)))
        yield from ((os.path.relpath(os.path.join(cwd, path), start), path) for path in found)


def with_folders_listed(inputs: list[tuple[str, str]], cwd: str) -> list[tuple[str, str]]:
    """Each folder gives way to its files, and a file that was named twice is there once."""
    sources: dict[str, str] = {}
    for top, place in inputs:
        for name, source in _files(top, place, cwd):
            if os.path.normpath(sources.setdefault(name, source)) != os.path.normpath(source):
                raise Refused(f"--input: two files are named {name!r}, and would land in one folder")
    return list(sources.items())


def _has_no_files(folder: str) -> bool:
    try:
        return not any(files_in(folder, follow_links=True))
    except OSError:
        return False  # It is a file, or else listing it will say what is wrong.


def _files(name: str, source: str, cwd: str) -> list[tuple[str, str]]:
    if scheme_of(source) or not os.path.isdir(folder := os.path.join(cwd, source)):
        return [(name, source)]
    try:
        paths = list(islice(files_in(folder, follow_links=True), _MAX_FOLDER_FILES + 1))
    except OSError as error:
        raise Refused(f"cannot read the input folder {error.filename}: {error.strerror}") from None
    if not paths:
        raise Refused(f"the input folder {source} has no files; leave it out, and let the job make it")
    if len(paths) > _MAX_FOLDER_FILES:
        raise Refused(f"the input folder {source} has over {_MAX_FOLDER_FILES:,} files; pack it with tar")
    return [(os.path.normpath(f"{name}/{path}"), os.path.join(source, path)) for path in paths]
