"""The contract between the queue and a target. Its methods run on the daemon's loop, and must not block it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast

from msgspec import Struct, to_builtins

from gpuce.api.options import Options
from gpuce.api.types import Entrance
from gpuce.home import Home
from gpuce.model.allocation import Allocation
from gpuce.model.attempt import Receipt
from gpuce.model.context import Context
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import Awaited, JobSpec, StoredJob, Submission, Wait
from gpuce.model.life import HandleChanged, Life, Report, Timing
from gpuce.model.traits import Traits
from gpuce.settings import Settings
from gpuce.system.reserve import DiskReserve
from gpuce.targets.jobfiles import files_of
from gpuce.workspace.returning import Returned

H = TypeVar("H")

# Tells the caller whose request is being served why the answer is slow to come.
tell_caller: ContextVar[Callable[[str], None] | None] = ContextVar("tell_caller", default=None)

# What the daemon sees to itself, wherever a job runs.
EVERYWHERE = frozenset(
    {"command", "target", "name", "cwd", "stdout", "stderr", "clean_env"}
    | {
        "retries",
        "resume_on",
        "max_resumes",
        "max_running",
        "notify",
        "notify_command",
        "foreground",
        "script",
    }
)
# What the shepherd sees to, on every target that runs it.
BY_SHEPHERD = frozenset(
    {
        "grace",
        "signal",
        "gpu_mode",
        "isolate",
        "image",
        "runtime",
        "mount",
        "entrypoint",
        "sandbox",
        "snapshot",
        "payload",
    }
)


def unexpressed(spec: JobSpec, expressed: frozenset[str]) -> list[str]:
    """The fields that a job sets beyond those."""
    return [name for name in to_builtins(spec) if name not in expressed]


class AllocationsLink(Protocol):
    """What a target may ask of the ledger about allocations. They are opened, and reported on, as attempts are."""

    def of(self, first_id: int) -> list[Allocation]:
        """A submission's, until they are settled. One that has ended has no `life`."""

    def last_serial(self, first_id: int) -> int: ...

    def count(self, allocation: Allocation, job: StoredJob, receipt: Receipt) -> None:
        """An attempt is about to be reported as having ended in it."""

    def settle(self, allocation: Allocation) -> None:
        """It has ended, and so have the attempts that it took, so it can be charged."""


class QueueLink(Protocol):
    """What a target may ask of the queue."""

    @property
    def allocations(self) -> AllocationsLink: ...

    def line(self, target: Target[Any], depth: int) -> list[StoredJob]:
        """The jobs that may start if it has room, best first, with at most `depth` of any one request."""

    def room(self, job: StoredJob, target: Target[Any]) -> float:
        """For how many jobs like this one an attempt may be opened now. Ask again after every `await`."""

    def is_free(self, job: StoredJob, target: Target[Any]) -> bool:
        """The same without the limits, for the rest of a batch whose `room` is known."""

    def ready_from(self, job: StoredJob, limit: int) -> list[StoredJob]:
        """A ready job, and the ready ones that follow it in its submission."""

    def begin(self, job: StoredJob, target: Target[H], handle: H) -> OpenAttempt[H]:
        """Opens an attempt, which must not start before that is on the disk."""

    def go_on(self, attempt: OpenAttempt[H], receipt: Receipt, handle: H) -> OpenAttempt[H]:
        """Closes an attempt, and opens the next, which the target has given its job by itself."""

    def blocked(self, target: Target[Any]) -> Iterator[Iterator[StoredJob | None]]:
        """For each submission, its jobs that wait here for others. None is a step of the search."""

    def unfinished(self, submission: Submission) -> Iterator[StoredJob]: ...

    def explain(self, job: StoredJob) -> Wait | None: ...

    def awaited(self, job: StoredJob, own: bool) -> Iterator[Awaited]:
        """What it alone still waits for, or else what its whole submission does."""

    def why_blocked(self, job: StoredJob) -> Wait: ...

    def report(self, job: StoredJob, report: Report) -> None:
        """For `OpenAttempt.report`."""

    def cancel(self, job: StoredJob, reason: str) -> None: ...

    def job(self, job_id: int) -> StoredJob | None: ...

    def receipt(self, job: StoredJob) -> Receipt:
        """What is stored of its latest attempt."""

    def has_unfinished(self) -> bool: ...

    def wake(self, target: str) -> None:
        """Has `Target.dispatch` called again."""

    def after_commit(self, action: Callable[[], object]) -> None:
        """Acts once all that has been stored so far is on the disk."""

    async def durable(self) -> None:
        """Returns at that same moment."""

    def recall(self, name: str) -> str | None: ...

    def remember(self, name: str, value: str | None) -> None: ...


class PlannedDrain(NamedTuple):
    # In seconds since 1970.
    at: float
    reason: str

    def __str__(self) -> str:
        return f"will be drained at {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(self.at))} ({self.reason})"


@dataclass
class Site:
    """The daemon's side, as targets see it."""

    home: Home
    queue: QueueLink
    reserve: DiskReserve
    settings: Settings
    # The daemon's starting environment.
    environ: dict[str, str]
    # The reason for each target and device that is out of service, by name or UUID.
    drains: dict[str, str]
    # Runs a coroutine beside the daemon's other work. If it fails, the daemon ends and is started again.
    spawn: Callable[[Coroutine[Any, Any, None]], None]
    # The targets and devices that are to be drained. Until then they take only jobs that will have ended.
    planned_drains: dict[str, PlannedDrain] = field(default_factory=dict)
    # Under the system daemon, how many of this machine's cards each uid holds outside the queue.
    held_outside: Counter[int] = field(default_factory=Counter)

    def trusted(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Where to look for a scheduler. A user must not choose what root runs, or who gets the site's login."""
        return self.environ if self.home.system else environ


class OpenAttempt(Generic[H]):
    """A target's hold on one attempt. Once that has ended, reports through it count for nothing."""

    def __init__(self, job: StoredJob, site: Site) -> None:
        assert job.life is not None
        self.job = job
        self.token = job.token
        self.files = files_of(job, site.home)
        self.opened_at = job.life.opened_at
        self.handle = cast(H, job.life.handle)
        self._serial = job.serial
        self._queue = site.queue

    @property
    def life(self) -> Life | None:
        """None once it has ended."""
        return self.job.life if self.job.serial == self._serial else None

    def report(self, report: Report) -> None:
        if self.life is not None:
            self._queue.report(self.job, report)

    def keep(self, handle: H) -> None:
        self.handle = handle
        self.report(HandleChanged(handle))


class FoundAttempt(NamedTuple):
    """An attempt of which there are files, and which the store has lost."""

    job: StoredJob
    serial: int
    handle: object


class UpdatedThere(NamedTuple):
    ids: set[int]
    # Why others were not.
    problems: list[str]


class Approval(Struct, frozen=True, kw_only=True):
    """A target's answer to a request that it can honour. `terms` and `pool` go into the `Submission`."""

    terms: object
    pool: str = ""
    warnings: tuple[str, ...] = ()
    # The node sets variables that cannot be known here.
    node_adds_variables: bool = False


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


class Target(ABC, Generic[H]):
    """It starts, stops, recovers and reports. `H` is the type of its attempts' handles, which must be JSON data."""

    # The keys of its `[targets.NAME]` table.
    Settings: ClassVar[type[Struct]] = NoSettings
    # The fields of `JobSpec` that it honours, besides `EVERYWHERE`. A job that sets another is refused.
    expresses: frozenset[str] = frozenset()
    # Whether it has a `change_time_limit`.
    changes_time_limits = False
    # Whether it has an `entrance`.
    can_be_entered = False
    # It is another gpuce. It sees to retries and to dependencies among its jobs, and it has an `update`.
    is_a_queue = False

    def __init__(self, name: str, site: Site, settings: Any) -> None:
        self.name = name
        self.site = site
        self.queue = site.queue
        self.settings = settings
        # By the job's id. The queue keeps it up to date.
        self.attempts: dict[int, OpenAttempt[H]] = {}
        # Likewise its allocations, by their tokens.
        self.allocations: dict[str, OpenAttempt[H]] = {}

    def configure(self, settings: Any) -> None:
        """The settings have changed: its own, or the site's."""
        self.settings = settings

    def refuse_pretend(self, dry_run: bool) -> None:
        """For a target whose jobs run on other machines."""
        if self.site.home.pretend and not dry_run:
            raise Refused(f"pretend GPUs are on this machine only; leave out --pretend to use {self.name}")

    @property
    def is_out_of_reach(self) -> bool:
        """It is known not to answer at present, so nothing else is to wait for it."""
        return False

    # Taking a submission.

    @abstractmethod
    async def check(self, spec: JobSpec, context: Context, dry_run: bool) -> Approval:
        """Raises Refused for a request that it can never honour."""

    @abstractmethod
    def preview(self, jobs: Sequence[StoredJob], context: Context) -> str:
        """What it would be handed for these jobs, which are of one submission. It runs in a thread."""

    async def accept(self, first: StoredJob) -> None:
        """The submission is stored, and its client waits. If this raises Refused, it is withdrawn."""

    async def remarks(self, submission: Submission) -> list[str]:
        """What that client is to be told afterwards."""
        return []

    # Starting.

    @abstractmethod
    async def dispatch(self) -> None:
        """Starts what it can of `queue.line`. It is called after every change, and once a second."""

    def obstacle(self, job: StoredJob) -> Wait | None:
        """Why it cannot be offered this job now, whatever else runs."""
        return None

    def weigh(self, job: StoredJob) -> float:
        """As how many GPUs a running job counts in its owner's fair share. A batch system keeps its own account."""
        return 0

    def packs(self, job: StoredJob) -> bool:
        """Whether it runs the job in an allocation, which then counts against the limits in the job's place."""
        return False

    def throttles(self, job: StoredJob) -> bool:
        """Whether it keeps to the job's `max_running` by itself, among jobs that it is given together."""
        return False

    @abstractmethod
    def explain(self, job: StoredJob) -> Wait:
        """Why it has not taken a job that it may take, from what is known already."""

    async def refresh(self, attempts: Sequence[OpenAttempt[H]]) -> None:
        """Reports which of them are held or suspended at this moment, where others can change that."""

    async def details(self, job: StoredJob) -> list[str]:
        """More about a job's wait, freshly found out."""
        return []

    # Following.

    @abstractmethod
    def timing(self, job: StoredJob) -> Timing: ...

    @abstractmethod
    def stop(self, attempt: OpenAttempt[H], force: bool) -> None:
        """Sets about ending it. Without `force`, the job is to get its grace."""

    def give_up(self, attempt: OpenAttempt[H]) -> None:
        """It has been `Missing` for longer than the target's patience."""

    @abstractmethod
    async def control(self, verb: str, attempts: Sequence[OpenAttempt[H]]) -> None:
        """Holds, releases, suspends or resumes them, and reports that. Raises Refused for what it cannot do."""

    async def take_back(self, attempts: Sequence[OpenAttempt[H]]) -> list[OpenAttempt[H]]:
        """Removes those that still wait in a queue of its own, and returns those that now can never start."""
        return []

    async def change_time_limit(self, attempts: Sequence[OpenAttempt[H]], seconds: float) -> None:
        """Their jobs get the new `time` once this has returned. Raises Refused if it cannot be done."""
        raise NotImplementedError

    async def update(self, attempts: Sequence[OpenAttempt[H]], changes: Options) -> UpdatedThere:
        """Has their jobs changed where they are."""
        raise NotImplementedError

    async def entrance(self, job: StoredJob, name: str) -> Entrance | None:
        """To a door of a running job, which may be in another host's queue. None if it is not found to run."""
        raise NotImplementedError

    def revised(self, attempt: OpenAttempt[H]) -> None:
        """Its job has just been given new options."""

    def ended(self, job: StoredJob) -> None:
        """A job of this target's has reached a final state."""

    async def bring_back(self, job: StoredJob, folder: str | None) -> Returned:
        """What the jobs of its submission have written where this machine cannot see it."""
        return Returned([], [])

    async def purge(self, job: StoredJob, withdrawn: bool) -> list[str]:
        """The last jobs of its submission are about to be purged. Returns warnings, or raises to keep them."""
        return []

    async def abandon(self) -> None:
        """Ends its attempts without a word to the place where they are, which is gone for good."""
        raise NotImplementedError

    # After a restart.

    def recover(self, attempt: OpenAttempt[H]) -> None:
        """Takes up an attempt that this daemon did not open."""

    @abstractmethod
    async def find_lost(self, submission: Submission, marked: Mapping[StoredJob, int]) -> list[FoundAttempt]:
        """The attempts that the store does not know. `marked` has the serial of each that has been taken."""

    async def reaches(self, submission: Submission) -> bool:
        """Whether this host could look after a submission that was made on another."""
        return False

    # The devices.

    @abstractmethod
    async def devices(self, environ: Mapping[str, str]) -> list[DeviceStatus]: ...

    async def traits(self, environ: Mapping[str, str]) -> Traits:
        return {}

    @abstractmethod
    async def diagnose(self, environ: Mapping[str, str]) -> list[Finding]: ...
