"""The daemon's handlers, put together."""

from __future__ import annotations

from gpuce.daemon.binding import Binding
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.machine import MachineHandlers
from gpuce.daemon.remote.sandboxes import SandboxHandlers
from gpuce.daemon.remote.submissions import RemoteSubmissionHandlers
from gpuce.daemon.remote.tokens import TokenHandlers
from gpuce.daemon.site import Targets
from gpuce.daemon.usage import UsageHandlers
from gpuce.model.attempt import Context


def all_bindings(targets: Targets, own_context: Context) -> list[Binding]:
    """One for every call but `stop`, which is the server's own."""
    jobs = JobHandlers(targets, own_context)
    return [
        *jobs.bindings(),
        *MachineHandlers(targets, jobs.counts).bindings(),
        *RemoteSubmissionHandlers(targets, jobs).bindings(),
        *SandboxHandlers(targets.site, jobs.find).bindings(),
        *TokenHandlers(targets.site).bindings(),
        *UsageHandlers(targets.site).bindings(),
    ]
