"""A target's way to its scheduler: in whose environment, in which thread, and with what kept from before."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import time
import traceback
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple, TypeVar

from gpuce.devices.claims import SCOPE_VARIABLE
from gpuce.devices.vendor import mask_variables
from gpuce.model.attempt import OuterVariables
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError
from gpuce.model.job import StoredJob, Submission
from gpuce.shepherd import inner
from gpuce.shepherd.allocation import is_outer
from gpuce.system import disk, owners
from gpuce.system.variables import FOR_SCHEDULERS
from gpuce.targets.batch.attempts import ScheduledAttempt
from gpuce.targets.batch.inventory import with_site_memory
from gpuce.targets.batch.scheduler import Node, Scheduler
from gpuce.targets.batch.shell import Shell, Unreadable
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

T = TypeVar("T")


class Session(NamedTuple):
    scheduler: Scheduler
    shell: Shell


class Cluster:
    def __init__(self, name: str, site: Site, scheduler: Scheduler) -> None:
        self.name = name
        self.site = site
        # Where shepherds leave word that they have started or ended, so that one listing finds it all.
        self.inbox = f"{site.home.local}/inbox/{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        # Threads of its own, so that a scheduler which hangs delays no other target.
        self._threads = owners.OwnerPool(6, f"target-{name}")
        # The files and lines whose exceptions have been logged in full.
        self._traced: set[tuple[str, int | None]] = set()
        self.use(scheduler)

    def use(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.settings = scheduler.settings
        self._dialects: dict[str, Scheduler] = {}
        self._inventories: dict[str, tuple[float, list[Node] | None]] = {}

    async def call(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs blocking work. Whatever goes wrong in a scheduler's code comes back as a GpuceError."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        except GpuceError:
            raise
        except OSError as error:
            if error.errno in disk.FULL:
                self.site.reserve.give_up()
            raise GpuceError(
                f"{error.strerror}: {error.filename}" if error.filename else str(error)
            ) from error
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (frame.filename, frame.lineno)) not in self._traced:
                self._traced.add(place)
                log.warning("the code for %s raised an exception", self.name, exc_info=True)
            raise Unreadable(f"cannot make sense of {self.name}'s answer: {error!r}") from error

    async def call_for(self, job: StoredJob, work: Callable[..., T], *arguments: Any) -> T:
        """The same, as the job's owner."""
        with owners.on_behalf_of(job.submission.owner.uid):
            return await self.call(work, *arguments)

    def which(self, environ: Mapping[str, str]) -> str:
        """Tells apart the clusters that one target's name may stand for in different environments."""
        own = self.site.trusted(environ)
        values = [owners.current_uid(), *(own.get(name) for name in self.scheduler.site_variables)]
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]

    def outer(self, scheduler: Scheduler) -> OuterVariables:
        """The variables that belong to a job in which the submitter runs, and not to the one submitted."""
        devices = sorted({*mask_variables(), "CUDA_DEVICE_ORDER"})
        return {
            "prefixes": list(scheduler.job_variables),
            "kept": list(scheduler.site_variables),
            "devices": devices,
            "names": [SCOPE_VARIABLE, inner.VARIABLE, "HOSTNAME"],
        }

    def batch_folder(self, attempt: ScheduledAttempt) -> str:
        return f"{self.site.home.submission_folder(attempt.job.submission.id)}/{attempt.handle['batch']}"

    # These block.

    def session(self, environ: Mapping[str, str]) -> Session:
        if self.site.home.system:
            # With a user's PATH, the user would choose what the daemon takes for the scheduler's answers.
            needed = *FOR_SCHEDULERS, *self.scheduler.site_variables
            environ = owners.login_environment(owners.current_uid(), self.site.environ, needed)
        outer = self.outer(self.scheduler)
        kept = {name: value for name, value in environ.items() if not is_outer(name, outer)}
        shell = Shell(kept, self.settings.command_timeout)
        if (which := self.which(environ)) not in self._dialects:
            self._dialects[which] = self.scheduler.dialect(shell)
        return Session(self._dialects[which], shell)

    def context(self, submission: Submission) -> Context:
        context: Context | None = disk.read_json(self.site.home.context_file(submission.id))
        return context or {"environ": self.site.environ}

    def session_of(self, submission: Submission) -> Session:
        return self.session(self.context(submission)["environ"])

    def inventory(self, session: Session, max_age: float) -> list[Node] | None:
        which = self.which(session.shell.environ)
        read_at, nodes = self._inventories.get(which, (-inf, None))
        if time.monotonic() - read_at > max_age:
            nodes = session.scheduler.inventory(session.shell)
            nodes = nodes and with_site_memory(nodes, self.settings)
            self._inventories[which] = time.monotonic(), nodes
        return nodes
