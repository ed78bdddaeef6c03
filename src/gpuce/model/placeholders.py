"""`{name}` in a job's text. Only known names are replaced; other braces and `${name}` stay as they are."""

from __future__ import annotations

import re

_PLACEHOLDER = r"(?<!\$)\{([A-Za-z_][\w.-]*)\}"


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


def names_in(template: str) -> set[str]:
    return set(uses_in(template))


def uses_in(template: str) -> list[str]:
    """A name for each time that it is used."""
    return re.findall(_PLACEHOLDER, template)
