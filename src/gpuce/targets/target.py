"""What the daemon asks of every target. Its methods run on the daemon's loop, and must not block it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Struct, to_builtins

from gpuce.home import Home
from gpuce.model.attempt import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Job, JobSpec, Submission
from gpuce.settings import Settings
from gpuce.store.ledger import Ledger
from gpuce.store.room import Room

# Tells the caller whose request is being served why the answer is slow to come.
tell_caller: ContextVar[Callable[[str], None] | None] = ContextVar("tell_caller", default=None)

# What the daemon sees to itself, wherever a job runs.
EVERYWHERE = frozenset(
    {"command", "target", "name", "cwd", "stdout", "stderr", "clean_env"}
    | {"retries", "max_running", "foreground"}
)
# What the shepherd sees to, on every target that runs it.
BY_SHEPHERD = frozenset(
    {"grace", "signal", "gpu_mode", "isolate", "image", "runtime", "mount", "entrypoint", "sandbox"}
)


def unexpressed(spec: JobSpec, expressed: frozenset[str]) -> list[str]:
    """The fields that a job sets beyond those."""
    return [name for name in to_builtins(spec) if name not in expressed]


@dataclass
class Site:
    """The daemon's side, as targets see it."""

    home: Home
    ledger: Ledger
    room: Room
    settings: Settings
    # The daemon's starting environment.
    environ: dict[str, str]
    # The reason for each target and device that is out of service, by name or UUID.
    drains: dict[str, str]

    def open_jobs(self, target: str) -> list[Job]:
        return [job for job in self.ledger.open.values() if job.spec.target == target]

    def halted(self, target: str) -> tuple[str, str] | None:
        """The reason code and the reason, if no job at all may start on a target."""
        if target in self.drains:
            return "drained", f"{target} is drained: {self.drains[target]}"
        return None if self.room.enough() else ("disk_full", self.room.complaint)

    def trusted(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Where to look for a scheduler. A user must not choose what root runs, or who gets the site's login."""
        return self.environ if self.home.system else environ


class Terms(Struct, frozen=True):
    """A target's answer to a request that it can honour. `notes` come back as `Submission.terms`."""

    notes: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()


class DeviceStatus(Struct, kw_only=True):
    """A row of `gpuce gpus`."""

    index: int | None
    uuid: str | None = None
    vendor: str | None = None
    model: str | None = None
    memory_bytes: int | None = None
    state: str
    reason: str | None = None
    node: str
    target: str
    jobs: list[int] = []
    kind: str = "gpu"
    # Its model is a MIG slice's, and its index is its card's.
    slice: bool = False
    # What a job must name to get it, if a plain job cannot: its `vendor` or its `model`.
    held_back: str | None = None
    mode: str | None = None
    utilization: float | None = None
    memory_used_bytes: int | None = None
    temperature: float | None = None
    # Of its node: the queues that reach it, where the target has queues, and its size.
    queues: Sequence[str] | None = None
    node_cpus: int | None = None
    node_memory_bytes: int | None = None


class NoDevices(GpuceError):
    """The target is sound, and has no devices at all."""


class Finding(Struct, frozen=True):
    """A line of `gpuce doctor`. `status` is ok, warning or fault."""

    check: str
    status: str
    detail: str


class NoSettings(Struct, frozen=True):
    pass


class Target(ABC):
    # The keys of its `[targets.NAME]` table.
    Settings: ClassVar[type[Struct]] = NoSettings
    # The fields of `JobSpec` that it honours, besides `EVERYWHERE`. A job that sets another is refused.
    expresses: frozenset[str] = frozenset()

    def __init__(self, name: str, site: Site, settings: Any) -> None:
        self.name = name
        self.site = site
        self.ledger = site.ledger
        self.settings = settings

    def configure(self, settings: Any) -> None:
        """The settings have changed: its own, or the site's."""
        self.settings = settings

    def open_jobs(self) -> list[Job]:
        return self.site.open_jobs(self.name)

    def refuse_pretend(self, dry_run: bool) -> None:
        """For a target whose jobs run on other machines."""
        if self.site.home.pretend and not dry_run:
            raise Refused(f"pretend GPUs are on this machine only; leave out --pretend to use {self.name}")

    @abstractmethod
    async def run(self) -> None:
        """Recovers its open attempts, then starts and follows jobs until it is cancelled."""

    @abstractmethod
    def wake(self) -> None:
        """Its ready jobs, or the drains, have changed."""

    @abstractmethod
    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Terms:
        """Raises Refused for a request that it can never honour."""

    @abstractmethod
    def preview(self, jobs: Sequence[Job], context: Context) -> str:
        """What it would be handed for these jobs, which are of one submission."""

    @abstractmethod
    async def accept(self, submission: Submission) -> None:
        """Takes up stored jobs. If it raises Refused, none of them exists there, and they are withdrawn."""

    @abstractmethod
    async def control(self, verb: str, jobs: Sequence[Job]) -> None:
        """Cancels, holds, releases, suspends or resumes open attempts, and tells the ledger."""

    @abstractmethod
    def explain(self, job: Job) -> tuple[str, str]:
        """The reason code and the reason for a ready job's wait, from what is known already."""

    async def details(self, job: Job) -> list[str]:
        """More about a job's wait, freshly found out."""
        return []

    @abstractmethod
    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]: ...

    @abstractmethod
    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]: ...

    def close(self) -> None:  # noqa: B027
        """The daemon is stopping on purpose. Running jobs go on."""
