"""A target's way to its scheduler: in whose environment, in which thread, and with what kept from before."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import json
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from gpuce.system import disk, export, owners
from gpuce.system.variables import FOR_SCHEDULERS
from gpuce.targets.batch.attempts import ScheduledAttempt, terms_of
from gpuce.targets.batch.inventory import with_site_memory
from gpuce.targets.batch.scheduler import Node, Scheduler
from gpuce.targets.batch.shell import CommandFailed, Shell, Unreadable
from gpuce.targets.jobfiles import context_file, nodes_see
from gpuce.targets.target import Site

log = logging.getLogger(__name__)

T = TypeVar("T")

_MODELS_SECONDS = 600


class Session(NamedTuple):
    scheduler: Scheduler
    shell: Shell


class Cluster:
    def __init__(self, name: str, site: Site, scheduler: Scheduler) -> None:
        self.name = name
        self.site = site
        # Threads of its own, so that a scheduler which hangs delays no other target.
        self._threads = owners.OwnerPool(6, f"target-{name}")
        # A user can hang those with a file. These are for asking about jobs and stopping them, which needs none.
        self._asking_threads = owners.OwnerPool(6, f"target-{name}")
        # The files and lines whose exceptions have been logged in full.
        self._traced: set[tuple[str, int | None]] = set()
        self.use(scheduler)

    def use(self, scheduler: Scheduler) -> None:
        self.scheduler, scheduler.target = scheduler, self.name
        self.settings = scheduler.settings
        self._dialects: dict[str, Scheduler] = {}
        self._inventories: dict[str, tuple[float, list[Node] | None]] = {}

    async def call(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs blocking work. Whatever goes wrong in a scheduler's code comes back as a GpuceError."""
        return await self._call(self._threads, work, *arguments)

    async def _call(self, threads: owners.OwnerPool, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
        except GpuceError:
            raise
        except OSError as error:
            if error.errno in disk.FULL and not self.site.home.system:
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

    async def ask_for(self, job: StoredJob, work: Callable[..., T], *arguments: Any) -> T:
        """The same, for work that under the system daemon opens none of the owner's files."""
        with owners.on_behalf_of(job.submission.owner.uid):
            return await self._call(self._asking_threads, work, *arguments)

    async def nodes(self, environ: Mapping[str, str]) -> list[Node] | None:
        """Freshly listed, or None if this user may not know."""
        try:
            return await self.call(lambda: self.inventory(self.session(environ), 0))
        except GpuceError as error:
            raise GpuceError(f"cannot reach {self.name}: {error}") from None

    async def ask_about(self, job: StoredJob, work: Callable[..., T], *arguments: Any) -> T:
        """The same, for work with the `witness`. No one user's threads must hold up a poll for all."""
        with owners.on_behalf_of(os.geteuid() if self.polls_for_all else job.submission.owner.uid):
            return await self._call(self._asking_threads, work, *arguments)

    @property
    def polls_for_all(self) -> bool:
        return self.site.home.system and self.scheduler.answers_root and self.scheduler.lists_many_users

    def which(self, environ: Mapping[str, str]) -> str:
        """Tells apart the clusters that one target's name may stand for in different environments."""
        own = self.site.trusted(environ)
        values = [owners.current_uid(), *(own.get(name) for name in self.scheduler.site_variables)]
        return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]

    def outer(self, scheduler: Scheduler, environ: Mapping[str, str]) -> OuterVariables:
        """The variables that belong to a job in which the submitter runs, and not to the one submitted."""
        devices = sorted({*mask_variables(), "CUDA_DEVICE_ORDER"})
        return {
            "prefixes": list(scheduler.job_variables),
            "kept": [*scheduler.site_variables, *scheduler.users_variables(environ)],
            "devices": devices,
            "names": [SCOPE_VARIABLE, inner.VARIABLE, "HOSTNAME"],
        }

    def counts_first(self, submission: Submission) -> bool:
        """Whether its programs wait until the scheduler has said how many GPUs its own words have asked for."""
        spec = submission.spec
        return self.site.home.system and nodes_see(submission) and bool(spec.native or spec.constraint)

    def batch_folder(self, attempt: ScheduledAttempt) -> str:
        return f"{self.site.home.submission_folder(attempt.job.submission.id)}/{attempt.handle['batch']}"

    # These block.

    def inbox(self, uid: int) -> str:
        """Where a user's shepherds leave word that they have started or ended, so that one listing finds it all."""
        home, name = self.site.home, hashlib.sha256(self.name.encode()).hexdigest()[:8]
        if not home.system:
            return f"{home.local}/inbox/{name}"
        own = export.target_of(home.export_link(uid))
        return f"{own if own and export.is_own(own, uid) else home.local}/inbox/{name}.{uid}"

    def provide_inbox(self, uid: int) -> None:
        if (inbox := self.inbox(uid)).startswith(f"{self.site.home.local}/inbox/"):
            owners.provide_folder(inbox, uid)
        else:
            os.makedirs(inbox, exist_ok=True)

    def session(self, environ: Mapping[str, str]) -> Session:
        if self.site.home.system:
            # With a user's PATH, the user would choose what the daemon takes for the scheduler's answers.
            needed = *FOR_SCHEDULERS, *self.scheduler.site_variables
            environ = owners.login_environment(owners.current_uid(), self.site.environ, needed)
        outer = self.outer(self.scheduler, environ)
        kept = {name: value for name, value in environ.items() if not is_outer(name, outer)}
        shell = Shell(kept, self.settings.command_timeout)
        if (which := self.which(environ)) not in self._dialects:
            self._dialects[which] = self.scheduler.dialect(shell)
        return Session(self._dialects[which], shell)

    def context(self, submission: Submission) -> Context:
        context: Context | None = disk.read_json(context_file(submission, self.site.home))
        return context or {"environ": self.site.environ}

    def session_of(self, submission: Submission) -> Session:
        return self.session(
            self.site.environ if self.site.home.system else self.context(submission)["environ"]
        )

    @contextmanager
    def witness(self, submissions: Sequence[Submission]) -> Iterator[Session]:
        """For asking about their jobs. A user can tamper with a command that runs as that user."""
        if not (self.site.home.system and self.scheduler.answers_root):
            yield self.session_of(submissions[-1])
            return
        with owners.acting_as(os.geteuid()):
            yield self._roots_session(
                {one.owner.uid for one in submissions}, terms_of(submissions[-1])["words"]
            )

    def find(self, attempt: ScheduledAttempt) -> list[str] | None:
        """The ids that the witness has for the attempt's batch, going by its name."""
        name, size = attempt.handle["name"], attempt.handle["size"]
        with self.witness([attempt.job.submission]) as (scheduler, shell):
            if not shell.about:
                shell = dataclasses.replace(shell, cwd=self.batch_folder(attempt))
            ids = scheduler.find(shell, name, size)
            if self.site.home.system and not ids:
                with suppress(CommandFailed):  # Many sites keep no accounting.
                    ids = scheduler.find_ended(shell, name, size)
        return ids

    def require_witness(self, words: Mapping[str, Any]) -> None:
        """Raises Refused if the system daemon could not follow jobs that ask so."""
        if self.site.home.system and self.scheduler.answers_root:
            owner = owners.current_uid()
            with owners.acting_as(os.geteuid()):
                self._roots_session({owner}, words)

    def _roots_session(self, users: set[int], words: Mapping[str, Any]) -> Session:
        scheduler, shell = self.session(self.site.environ)
        return Session(scheduler, scheduler.witness(dataclasses.replace(shell, about=tuple(users)), words))

    def gpu_models(self, session: Session) -> dict[str, str]:
        """The model of each node whose GPUs are all alike, by the node's short name."""
        models: dict[str, set[str | None]] = {}
        with suppress(GpuceError):
            for node in self.inventory(session, _MODELS_SECONDS) or ():
                gpus = (card.model for card in node.cards if card.kind == "gpu")
                models.setdefault(node.name.partition(".")[0], set()).update(gpus)
        return {node: model for node, kinds in models.items() if len(kinds) == 1 and (model := kinds.pop())}

    def inventory(self, session: Session, max_age: float) -> list[Node] | None:
        which = self.which(session.shell.environ)
        read_at, nodes = self._inventories.get(which, (-inf, None))
        if time.monotonic() - read_at > max_age:
            nodes = session.scheduler.inventory(session.shell)
            nodes = nodes and with_site_memory(nodes, self.settings)
            self._inventories[which] = time.monotonic(), nodes
        return nodes
