"""Which folder is a job's project."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuce.model.errors import Refused
from gpuce.system.paths import same_file
from gpuce.workspace.checkout import is_work_tree, work_tree
from gpuce.workspace.layout import is_within
from gpuce.workspace.listing import purpose


class FoundProject(NamedTuple):
    # It is spelt as the start of `cwd` is, since a node may know it by no other name.
    project: str | None
    cwd: str
    warnings: list[str]


def find_project(current: str, cwd: str, first: str, homes: Iterable[str], travels: bool) -> FoundProject:
    """That of the current folder, unless `cwd` leads out of it, or from outside git into a work tree.

    `cwd` may hold parameters, and `first` is the first job's. A home folder is refused, unless the job `travels`.
    """
    root, around = (work_tree(one) or os.path.realpath(one) for one in (current, first))
    homes, warnings = ["/", *homes], []
    only_cwd_is_in_git = is_work_tree(around) and not is_work_tree(root) and first == cwd
    if only_cwd_is_in_git or _is_among(root, homes):
        root = around
    elif not (_name_of(root, first) or is_within(os.path.realpath(first), root)):
        warnings.append(f"{purpose(travels)}: the job runs outside {root}, so it is {around} that is copied")
        root = around
    if _is_among(root, homes):
        what = "the whole file system" if root == "/" else f"your home folder, {root}"
        remedy = (
            "submit from the project's own folder"
            if same_file(root, first)
            else f"that is the git work tree around {first}, so run `git init` in the project's own folder"
        )
        if not travels:
            raise Refused(f"--snapshot will not copy {what}; {remedy}")
        return FoundProject(
            None, cwd, [f"the job runs in an empty folder, since gpuce will not send {what}; {remedy}"]
        )
    if (project := _name_of(root, first)) is None:
        # A link has led into the middle of the project.
        fixed = existing_folder(cwd)
        project, cwd = root, os.path.realpath(fixed) + cwd[len(fixed) :]
    return FoundProject(project, cwd, warnings)


def existing_folder(path: str) -> str:
    """The nearest one, for an absolute path that may hold parameters."""
    return next(folder for folder in _upwards(path) if os.path.isdir(folder))


def _is_among(folder: str, others: Iterable[str]) -> bool:
    return any(same_file(folder, other) for other in others)


def _name_of(root: str, inner: str) -> str | None:
    return next((folder for folder in _upwards(inner) if os.path.realpath(folder) == root), None)


def _upwards(folder: str) -> Iterator[str]:
    yield folder
    while folder != os.path.dirname(folder):
        yield (folder := os.path.dirname(folder))
