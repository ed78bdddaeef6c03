"""Whether a target can give a job the standard input of its `run`."""

from __future__ import annotations

from typing import Any

from gpuce.connections.ssh.destination import SCHEME
from gpuce.daemon.request import Request
from gpuce.model.runinput import no_input_on, terminal_wait
from gpuce.targets.host.target import HostTarget
from gpuce.targets.target import Target


def fit(request: Request, target: Target[Any]) -> None:
    """Input that is only offered is let go where it cannot be given. A host over SSH answers for itself."""
    context = request.context
    if "run_input" not in context:
        return
    if isinstance(target, HostTarget):
        can_give = target.settings.server.startswith(SCHEME) and request.batch is None
    else:
        can_give = target.can_be_entered
    if not can_give and context["run_input"] == "needed":
        raise no_input_on(f"the target {target.name}")
    if not can_give or target.name == "local":  # A local job has the very streams of `run`.
        del context["run_input"]
    else:
        terminal_wait({**context["environ"], **context["named"]})
