"""`{name}` in a job's text. Only known names are replaced; other braces and `${name}` stay as they are."""

from __future__ import annotations

import os
import re

# A table's column may be called almost anything.
_PLACEHOLDER = r"(?<!\$)\{([^{}]+)\}"

# The parameter of a sweep that is a script's `--array`, and that sweep's id.
ARRAY_INDEX, ARRAY_JOB = "SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_JOB_ID"
# A number with zeros before it, which only the name of a script's log can have.
_PADDED = rf"\{{(id|{ARRAY_INDEX}|{ARRAY_JOB}):0([0-9]{{1,2}})\}}"


def expand(template: str, values: dict[str, str]) -> str:
    if not values or "{" not in template:
        return template
    return re.sub(_PLACEHOLDER, lambda match: values.get(match[1], match[0]), template)


def expand_with_id(template: str, values: dict[str, str], job_id: int) -> str:
    """For a sweep's arguments, where `{{id}}` stands for the text `{id}`."""
    if "{id}" not in template:
        return expand(template, values)
    values = {**values, "id": str(job_id)}
    return "{id}".join(expand(piece, values) for piece in template.split("{{id}}"))


def expand_folder(template: str, values: dict[str, str]) -> str:
    """For an absolute path. As in `os.path.join`, a value that is one too replaces the folders before it."""
    if names_in(template).isdisjoint(values):
        return template
    marked = {name: "\0" * value.startswith("/") + value for name, value in values.items()}
    return os.path.normpath(expand(template, marked).rpartition("/\0")[2].replace("\0", ""))


def padded(name: str, width: int) -> str:
    return f"{{{name}:0{width}}}"


def expand_padded(template: str, values: dict[str, str]) -> str:
    def number(match: re.Match[str]) -> str:
        value = values.get(match[1], "")
        return value.zfill(int(match[2])) if value.isdecimal() else match[0]

    return re.sub(_PADDED, number, template)


def names_in_log(template: str) -> set[str]:
    return names_in(template) | {name for name, _ in re.findall(_PADDED, template)}


def names_in(template: str) -> set[str]:
    return set(uses_in(template))


def uses_in(template: str) -> list[str]:
    """A name for each time that it is used."""
    return re.findall(_PLACEHOLDER, template)
