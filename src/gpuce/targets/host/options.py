"""Which of a job's options its host is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuce.api.options import Options
from gpuce.formats.optiontext import as_typed
from gpuce.model.payloads import PAYLOAD

# This queue sees to these, or says them in the host's own terms.
_NOT_PASSED_ON = frozenset(
    {"target", "cwd", "snapshot", "key", "notify", "notify_command"}
    | {"env", "env_file", "after", "after_any", "after_each"}
)


def options_for_host(values: Options, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """As a job file has them, over those that it was to be given `earlier`. None takes one away."""
    options = {**earlier, **changes_for_host({name: values[name] for name in values if name != "env"})}
    if "payload" in options:
        options["payload"] = PAYLOAD
    return {name: value for name, value in options.items() if value is not None}


def changes_for_host(changes: Options) -> dict[str, Any]:
    """For its `update`."""
    options: dict[str, Any] = {
        name: None if value is None else as_typed(name, value)
        for name, value in changes.items()
        if name not in _NOT_PASSED_ON
    }
    return options | ({"env": list(map("=".join, changes["env"]))} if changes.get("env") else {})
