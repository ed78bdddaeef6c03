"""What a job is called."""

from __future__ import annotations

import os

from gpuce.model.job import JobSpec
from gpuce.model.placeholders import expand


def name_of(spec: JobSpec, params: dict[str, str], line: str | None) -> str:
    return expand(name_template(spec, line), params)


def name_template(spec: JobSpec, line: str | None) -> str:
    """Its parameters are still to be filled in."""
    program = (spec.command or (spec.image or "",))[0] if line is None else line.split(maxsplit=1)[0]
    return spec.name or os.path.basename(program)
