"""The folders in which a request's jobs are to run, and those of its logs."""

import os
import re
from itertools import islice

from gpuce.daemon.request import Request
from gpuce.formats import sweep
from gpuce.formats.sbatch.values import log_template
from gpuce.model.errors import Refused
from gpuce.model.placeholders import expand, expand_folder, names_in, names_in_log

# Of so many jobs, when `--cwd` has parameters. Each look may wait for a file server.
_MOST_FOLDERS_CHECKED = 10_000


def check(request: Request) -> None:
    """May block, as on a network file system."""
    varies = not names_in(request.spec.cwd).isdisjoint(request.values)
    jobs = islice(
        sweep.combinations(request.parameters, request.table), _MOST_FOLDERS_CHECKED if varies else 1
    )
    for folder in dict.fromkeys(expand_folder(request.spec.cwd, params) for params in jobs):
        if not os.path.isdir(folder):
            fault = f"{request.word_for('cwd')}: there is no folder {folder}"
            if not (varies and request.waits_for_others):
                raise Refused(fault)
            request.warnings.append(f"{fault} yet")
            return
    for name in "stdout", "stderr":
        path = getattr(request.spec, name)
        # A sandbox's own folder is made when the job starts.
        if path is not None and (request.spec.sandbox is None or os.path.isabs(path)):
            _check_log(request, name, path)


def _check_log(request: Request, name: str, template: str) -> None:
    fixed, *varying = expand(template, dict.fromkeys(["id", "name", *request.values], "\0")).split("\0")
    folder = os.path.dirname(os.path.join(request.first_folder, fixed))
    # A folder for a log of each job is made, unless it is so far off that a disk may not be mounted.
    is_near = not os.path.isabs(template) or os.path.isdir(os.path.dirname(folder))
    # So is one that a script names, as Slurm does.
    is_made = name in request.directives or (varying and is_near and not os.path.lexists(folder))
    if not (is_made or os.path.isdir(folder)):
        raise Refused(f"{name}: there is no folder {folder}; create it first")
    if os.path.isdir(path := os.path.join(request.first_folder, template)):
        file = f"{_id_mark(request, name)}.out"
        raise Refused(f"{request.word_for(name)}: {path} is a folder; name a file, such as {file} in it")


def _id_mark(request: Request, log: str) -> str:
    return "%j" if log in request.directives else "{id}"


def log_warnings(request: Request) -> list[str]:
    """For each log that several jobs of the sweep will write to, or that is named in Slurm's way."""
    warnings = []
    for stream in ("stdout", "stderr") if request.spec.stderr != request.spec.stdout else ("stdout",):
        path = getattr(request.spec, stream)
        if path and stream not in request.spelling and (marks := re.findall("%[0-9]*[jJAax]", path)):
            ours = log_template(path, {"x": "{name}"}, dict.fromkeys("jJAa", "id"))
            ours = re.sub(r"\{id:\d+\}", "{id}", ours)
            warnings.append(f"{stream}: {marks[0]} is filled in only in #SBATCH lines; here, write {ours}")
        if path is None or path.startswith("/dev/") or (request.spec.sandbox and not os.path.isabs(path)):
            continue
        used = names_in_log(path)
        if "name" in used and "name" not in request.table:
            used |= names_in(request.spec.name or "".join(request.spec.command[:1])) - {"id"}
        if not os.path.isabs(path):
            used |= names_in(request.spec.cwd) - {"id"}
        if "id" not in used and not _tell_jobs_apart(request, used):
            mark = _id_mark(request, stream)
            warnings.append(f"{stream}: several jobs will write to {path}; put {mark} in it for a file each")
    return warnings


def _tell_jobs_apart(request: Request, names: set[str]) -> bool:
    """Whether no two jobs have the same values for all of these."""
    varying = {name for name, values in request.parameters.items() if len(values) > 1}
    rows = set(zip(*(request.table[name] for name in names & request.table.keys()), strict=True))
    by_rows = max(len(rows), 1) == sweep.count_of({}, request.table)
    return by_rows and varying <= names and len(request.lines or ()) <= 1
