"""The kinds of target."""

from __future__ import annotations

from pkgutil import resolve_name

from gpuce.model.errors import Refused, suggestion
from gpuce.targets.target import Target

KINDS = {
    "local": "gpuce.targets.local.target:LocalTarget",
}


def load_kind(kind: str, other_names: list[str]) -> type[Target]:
    if kind not in KINDS:
        known = sorted({*KINDS, *other_names} - {kind})
        raise Refused(
            f"unknown target {kind!r}{suggestion(kind, known) or '; there are ' + ', '.join(known)}"
        )
    target: type[Target] = resolve_name(KINDS[kind])
    return target
