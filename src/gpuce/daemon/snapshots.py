"""`--snapshot` at submission: which folder is the project, and having it copied. These block."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuce.daemon import bounds
from gpuce.daemon.request import Request
from gpuce.formats import sweep
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.job import Submission
from gpuce.model.placeholders import expand, expand_folder, names_in
from gpuce.shepherd.environment import inherited_variables, named_variables
from gpuce.system import owners
from gpuce.system.paths import same_file
from gpuce.targets import workspaces
from gpuce.workspace.checkout import is_work_tree, work_tree
from gpuce.workspace.layout import is_within
from gpuce.workspace.listing import MOST_BYTES

if TYPE_CHECKING:
    from gpuce.workspace.worker import FreezeTask

# Variables that say where code is looked for.
_SEARCH_PATHS = "PATH", "PYTHONPATH", "LD_LIBRARY_PATH"
_TEXTS_LOOKED_AT = 1000
_LONGEST_WARNING = 2000


def project_of(request: Request) -> str:
    """It is spelt as the start of the job's folder is, since a node may know it by no other name."""
    if request.spec.sandbox is not None:
        raise Refused(
            "--snapshot runs a job in a copy of the project, and --input and --output in a sandbox; choose one"
        )
    root = _root(request)
    if (project := _name_of(root, _first_folder(request))) is None:
        # A link has led into the middle of the project.
        fixed = next(folder for folder in _upwards(request.spec.cwd) if os.path.isdir(folder))
        cwd = os.path.realpath(fixed) + request.spec.cwd[len(fixed) :]
        project, request.spec = root, replace(request.spec, cwd=cwd)
    varies = names_in(request.spec.cwd) & {*request.parameters, *request.table}
    for params in islice(sweep.combinations(request.parameters, request.table), None if varies else 1):
        if not is_within(folder := expand_folder(request.spec.cwd, params), project):
            raise Refused(f"--snapshot: a job would run in {folder}, which is outside the project {project}")
    return project


def take(
    draft: Submission, request: Request, folder: str | None, home: Home, most_bytes: float
) -> Submission:
    """Copies its project into `folder`. Without one, it only refuses and warns as it would then."""
    if draft.project is None:
        return draft
    spec, context, params = request.spec, request.context, request.first_params
    inherited = inherited_variables(context, spec.clean_env, False)
    named = named_variables({"params": params}, context, inherited)
    searched = {} if spec.image else {name: inherited[name] for name in _SEARCH_PATHS if name in inherited}
    texts = {
        "the command": [*spec.command, *(request.lines or ())[:_TEXTS_LOOKED_AT]],
        "its script": [request.script.text] if request.script else [],
        "a parameter": list(params.values()),
        "--mount": list(spec.mount),
        **{name: [value] for name, value in (searched | named).items()},
    }
    words = request.lines[0].split() if request.lines else spec.command
    task: FreezeTask = {
        "do": "freeze",
        "project": draft.project,
        "folder": folder,
        "state": home.base,
        "most_bytes": int(min(most_bytes, MOST_BYTES)),
        "submitters_variables": context["environ"],
        "cwd": _first_folder(request),
        "command": [expand(word, params) for word in words[:_TEXTS_LOOKED_AT]],
        "variables": None if spec.image else inherited | named,
        "texts": texts,
    }
    outcome = workspaces.carry_out(task, draft.owner.uid)
    warnings = [warning[:_LONGEST_WARNING] for warning in outcome.get("warnings", ())]
    return replace(
        draft,
        git=(outcome["commit"][:64], outcome.get("dirty")) if "commit" in outcome else draft.git,
        warnings=bounds.first_warnings([*draft.warnings, *warnings]),
    )


def _root(request: Request) -> str:
    """That of the current folder, unless `--cwd` leads out of it, or from outside git into a work tree."""
    folder = _first_folder(request)
    root, around = (work_tree(one) or os.path.realpath(one) for one in (request.current_folder, folder))
    homes = ["/", request.context["environ"].get("HOME") or "/", owners.account(owners.current_uid()).home]
    only_cwd_is_in_git = is_work_tree(around) and not is_work_tree(root) and folder == request.spec.cwd
    if only_cwd_is_in_git or _is_among(root, homes):
        root = around
    elif not (_name_of(root, folder) or is_within(os.path.realpath(folder), root)):
        request.warnings.append(f"--snapshot: the job runs outside {root}, so it is {around} that is copied")
        root = around
    if _is_among(root, homes):
        what = "the whole file system" if root == "/" else f"your home folder, {root}"
        remedy = (
            "submit from the project's own folder"
            if same_file(root, folder)
            else f"that is the git work tree around {folder}, so run `git init` in the project's own folder"
        )
        raise Refused(f"--snapshot will not copy {what}; {remedy}")
    return root


def _first_folder(request: Request) -> str:
    return expand_folder(request.spec.cwd, request.first_params)


def _is_among(folder: str, others: Iterable[str]) -> bool:
    return any(same_file(folder, other) for other in others)


def _name_of(root: str, inner: str) -> str | None:
    return next((folder for folder in _upwards(inner) if os.path.realpath(folder) == root), None)


def _upwards(folder: str) -> Iterator[str]:
    yield folder
    while folder != os.path.dirname(folder):
        yield (folder := os.path.dirname(folder))
