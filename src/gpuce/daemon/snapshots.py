"""`--snapshot`, or a job for a host, at submission: which folder is the project, and having it copied. These block."""

from __future__ import annotations

from itertools import chain, islice
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuce.connections.travel import choosing
from gpuce.daemon import bounds
from gpuce.daemon.request import Request
from gpuce.formats import sweep
from gpuce.home import Home
from gpuce.model.errors import Refused
from gpuce.model.job import Submission
from gpuce.model.placeholders import expand, expand_folder, names_in
from gpuce.settings import convert, own_keys
from gpuce.shepherd.environment import inherited_variables, named_variables
from gpuce.system import owners
from gpuce.targets import workspaces
from gpuce.targets.host.settings import HostSettings
from gpuce.targets.target import Site
from gpuce.workspace.bypasses import BypassFinder
from gpuce.workspace.layout import is_within
from gpuce.workspace.listing import MOST_BYTES, ProjectFiles, purpose
from gpuce.workspace.roots import find_project

if TYPE_CHECKING:
    from gpuce.workspace.worker import FreezeTask

# Variables that say where code is looked for.
_SEARCH_PATHS = "PATH", "PYTHONPATH", "LD_LIBRARY_PATH"
_TEXTS_LOOKED_AT = 1000
_LONGEST_WARNING = 2000


def project_of(request: Request) -> str | None:
    """None for a job that travels without one, since it was submitted from the home folder."""
    if request.spec.sandbox is not None:
        raise Refused(
            "--snapshot runs a job in a copy of the project, and --input and --output in a sandbox; choose one"
        )
    homes = [request.context["environ"].get("HOME") or "/", owners.account(owners.current_uid()).home]
    project, cwd, warnings = find_project(
        request.current_folder, request.spec.cwd, _first_folder(request), homes, request.travels
    )
    request.spec = replace(request.spec, cwd=cwd)
    request.warnings += warnings + [choosing.NO_EARLIER_FILES] * (
        request.travels and request.waits_for_others
    )
    if project is None:
        return None
    varies = names_in(request.spec.cwd) & {*request.parameters, *request.table}
    for params in islice(sweep.combinations(request.parameters, request.table), None if varies else 1):
        if not is_within(folder := expand_folder(request.spec.cwd, params), project):
            raise Refused(
                f"{purpose(request.travels)}: a job would run in {folder}, which is outside the project {project}"
            )
    return project


def take(
    draft: Submission, request: Request, folder: str | None, home: Home, most_bytes: float
) -> Submission:
    """Copies its project into `folder`. Without one, it only refuses and warns as it would then."""
    if draft.project is None:
        return draft
    spec, context, params = request.spec, request.context, request.first_params
    inherited = inherited_variables(context, spec.clean_env, False)
    words = request.lines[0].split() if request.lines else spec.command
    task: FreezeTask = {
        "do": "freeze",
        "project": draft.project,
        "folder": folder,
        "state": home.base,
        "most_bytes": int(min(most_bytes, MOST_BYTES)),
        "travels": request.travels,
        "submitters_variables": context["environ"],
        "cwd": _first_folder(request),
        "command": [expand(word, params) for word in words[:_TEXTS_LOOKED_AT]],
        "variables": None
        if spec.image
        else inherited | named_variables({"params": params}, context, inherited),
        "texts": _texts(request),
    }
    outcome = workspaces.carry_out(task, draft.owner.uid)
    warnings = [warning[:_LONGEST_WARNING] for warning in outcome.get("warnings", ())]
    return replace(
        draft,
        git=(outcome["commit"][:64], outcome.get("dirty")) if "commit" in outcome else draft.git,
        warnings=bounds.first_warnings([*draft.warnings, *warnings]),
    )


def left_at_home(draft: Submission, request: Request, site: Site) -> list[str]:
    """For a dry run: the warnings that sending its project would give."""
    if draft.project is None or not request.travels:
        return []
    host = convert(own_keys(site.settings.targets[request.spec.target]), HostSettings)
    try:
        files = ProjectFiles(draft.project, site.home.base, request.context["environ"], travels=True)
    except OSError as error:
        raise Refused(f"{purpose(True)}: cannot list {error.filename}: {error.strerror}") from None
    words = [expand(word, request.first_params) for word in request.spec.command[:_TEXTS_LOOKED_AT]]
    finder = BypassFinder(draft.project, files, _first_folder(request))
    named = finder.named_in(chain(words, *_texts(request).values()))
    outline = choosing.outline_of(draft.project, files)
    return list(choosing.of_project(draft.project, outline, named, host.folders, host.send).warnings)


def _texts(request: Request) -> dict[str, list[str]]:
    """Those that may name files, by what they are."""
    spec, params = request.spec, request.first_params
    inherited = inherited_variables(request.context, spec.clean_env, False)
    variables = named_variables({"params": params}, request.context, inherited)
    if not (spec.image or request.travels):
        variables = {name: inherited[name] for name in _SEARCH_PATHS if name in inherited} | variables
    return {
        "the command": [*spec.command, *(request.lines or ())[:_TEXTS_LOOKED_AT]],
        "its script": [request.script.text] if request.script else [],
        "a parameter": list(params.values()),
        "--mount": list(spec.mount),
        **{name: [value] for name, value in variables.items()},
    }


def _first_folder(request: Request) -> str:
    return expand_folder(request.spec.cwd, request.first_params)
