"""The submitter's side of `update`, and of `retry` with options."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gpuce.api.options import Options
from gpuce.formats.options import canonical
from gpuce.system.localtext import for_daemon
from gpuce.system.variables import with_value


def changes(options: Options, unset: Iterable[str], environ: Mapping[str, str]) -> dict[str, Any]:
    """As the daemon takes them. `unset` names the options to take away."""
    taken_away = dict.fromkeys(canonical(dict.fromkeys(unset, ""), "unset"))
    asked = {str(name): value for name, value in (taken_away | options).items()}
    if "env" in options:
        asked["env"] = [with_value(variable, environ) for variable in options["env"]]
    return for_daemon(asked)
