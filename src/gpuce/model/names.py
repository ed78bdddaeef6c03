"""What a job is called."""

from __future__ import annotations

import os
from functools import lru_cache

from gpuce.model.job import JobSpec, StoredJob
from gpuce.model.launchers import MOST_CHARACTERS, MOST_WORDS, program_of, program_of_line
from gpuce.model.placeholders import expand, names_in


def name_of(spec: JobSpec, params: dict[str, str], line: str | None) -> str:
    name = expand(name_template(spec, line), params)
    # A parameter may be the script's whole path.
    return name if spec.name else _file_name(name)


def name_template(spec: JobSpec, line: str | None) -> str:
    """Its parameters are still to be filled in."""
    if spec.name:
        return spec.name
    return _default(
        spec.command[:MOST_WORDS] or (spec.image or "",) if line is None else line[:MOST_CHARACTERS]
    )


def sweep_name(job: StoredJob) -> str:
    """What the jobs of its sweep are called. A stored name stands, though the default may have changed since."""
    template = name_template(job.spec, job.line)
    return template if names_in(template) & job.params.keys() else job.name


@lru_cache(maxsize=4)
def _default(command: tuple[str, ...] | str) -> str:
    """Every job of a sweep asks."""
    return _file_name(program_of_line(command) if isinstance(command, str) else program_of(command))


def _file_name(path: str) -> str:
    return os.path.basename(path.rstrip("/"))
