"""The daemon's handlers, put together."""

from __future__ import annotations

from gpuce.api import calls
from gpuce.daemon.binding import Binding, bind
from gpuce.daemon.entering import EnteringHandlers
from gpuce.daemon.explaining import ExplainingHandlers
from gpuce.daemon.handed import HandedHandlers
from gpuce.daemon.jobs import JobHandlers
from gpuce.daemon.machine import MachineHandlers
from gpuce.daemon.offer import OfferHandlers
from gpuce.daemon.onhosts import HostHandlers
from gpuce.daemon.remote.sandboxes import SandboxHandlers
from gpuce.daemon.remote.submissions import RemoteSubmissionHandlers
from gpuce.daemon.remote.tokens import TokenHandlers
from gpuce.daemon.settings import SettingsFollower
from gpuce.daemon.usage import UsageHandlers
from gpuce.daemon.users import UserHandlers
from gpuce.queue.queue import Queue


def for_other_hosts(queue: Queue, jobs: JobHandlers) -> list[Binding]:
    """What a host that shares the state folder passes on is never passed on again."""
    handed = HandedHandlers(queue, jobs)
    return [
        bind(calls.SUBMIT, jobs.submit_own),
        bind(calls.CONTROL, jobs.control_own),
        bind(calls.GIVE_BACK, handed.give_back_own),
        bind(calls.SETTLE, handed.settle_own),
    ]


def all_bindings(queue: Queue, settings: SettingsFollower, jobs: JobHandlers) -> list[Binding]:
    """One for every call but those that the server answers itself."""
    return [
        *jobs.bindings(),
        *EnteringHandlers(queue, settings, jobs).bindings(),
        *ExplainingHandlers(queue, settings, jobs).bindings(),
        *HandedHandlers(queue, jobs).bindings(),
        *HostHandlers(queue, settings, jobs).bindings(),
        *MachineHandlers(queue, settings).bindings(),
        *OfferHandlers(queue, settings).bindings(),
        *RemoteSubmissionHandlers(queue.site, settings, jobs).bindings(),
        *SandboxHandlers(queue.site, jobs.find).bindings(),
        *TokenHandlers(queue.site, queue.store.tokens).bindings(),
        *UserHandlers(queue).bindings(),
        *UsageHandlers(queue.site).bindings(),
    ]
