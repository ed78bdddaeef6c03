"""The one job model. Front ends translate into it, and targets out of it.

Text in it may hold the surrogate escapes that stand for bytes which are not UTF-8. It is stored and sent
as ASCII JSON, which keeps them.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuce.model.life import Life
from gpuce.model.sandbox import Sandbox
from gpuce.model.script import Script
from gpuce.model.states import State
from gpuce.model.users import user_name


class Principal(Struct, frozen=True):
    """On whose behalf a request is made."""

    uid: int
    subject: str | None = None
    vo: str | None = None
    # It came with a token. A guest's token is an issuer's, or one that an administrator made for the account.
    remote: bool = False
    guest: bool = False

    @property
    def user(self) -> str:
        return user_name(self.uid)


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What was asked for. Sizes are in bytes and times in seconds; `api.options` describes the fields.

    Variables are not here: they may be secrets, so they stay in the submission's context file.
    """

    command: tuple[str, ...] = ()
    target: str = "local"
    cwd: str = "/"
    name: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    clean_env: bool = False
    snapshot: bool = False
    # The file that it was copied from.
    payload: str | None = None

    gpus: int = 1
    gpu_model: str | None = None
    gpu_vendor: str | None = None
    gpu_mem: int | None = None
    share: bool = False
    gpu_mode: str | None = None
    mics: int = 0
    cpus: int | None = None
    mem: int | None = None
    time: float | None = None
    nodes: int = 1
    each_node: bool = False
    tasks_per_node: int | None = None
    isolate: bool = False

    image: str | None = None
    runtime: str | None = None
    mount: tuple[str, ...] = ()
    entrypoint: str | None = None
    sandbox: Sandbox | None = None
    script: Script | None = None

    queue: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    native: tuple[str, ...] = ()
    pack: int | None = None
    pack_time: float | None = None

    priority: int = 0
    retries: int = 0
    resume_on: tuple[str, ...] = ()
    max_resumes: int = 20
    max_running: int | None = None
    grace: float = 10.0
    signal: tuple[str, float] | None = None
    # Only how each URL starts. The rest may be a secret, and is in the context file.
    notify: tuple[str, ...] = ()
    notify_command: str | None = None

    # Set by `run`: the job has its submitter's terminal, and does not outwait the submitter.
    foreground: bool = False

    @property
    def shaped_by_script(self) -> bool:
        """Slurm gets a script's own words for its nodes, tasks, CPUs and memory. Those fields are then estimates."""
        return self.script is not None and self.script.on_slurm

    @property
    def gpus_by_script(self) -> bool:
        """Likewise for its GPUs."""
        return self.script is not None and self.script.all_gpus


RESOURCES = (
    "gpus",
    "gpu_model",
    "gpu_vendor",
    "gpu_mem",
    "share",
    "gpu_mode",
    "mics",
    "cpus",
    "mem",
    "time",
    "nodes",
)


# The rules by which a submission is read. It keeps them, so an upgrade does not change a job that waits.
# Under 1, `sh` runs a line as it stands, `{id}` in an argument is text, a sweep's shared log is not emptied,
# and each job has a folder of its own.
EDITION = 2


class Revision(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a job differs from its submission, since `update` or `retry` changed it."""

    # Fields of `JobSpec`, as JSON data.
    fields: dict[str, Any] = {}
    terms: object = None
    pool: str = ""
    variables_tag: str = ""
    # Beyond the submission's.
    variable_names: tuple[str, ...] = ()


class HandedFrom(Struct, frozen=True, kw_only=True):
    """Of a submission that another queue has handed over. Its programs see the numbers that they have there."""

    submission: int
    # For each job in order, its id there and the attempts that it has had before.
    ids: tuple[int, ...]
    attempts: tuple[int, ...]
    joined_logs: bool = False


class Submission(Struct, frozen=True, kw_only=True):
    """One acknowledged request: the template of the jobs `id` to `id + count - 1`.

    A job that has been changed has a `revised` copy, so that nothing else need know of the change.
    """

    id: int
    count: int
    sweep: bool
    owner: Principal
    spec: JobSpec
    submitted_at: float
    # Random, and so unique beyond this state folder.
    tag: str
    edition: int = 1
    warnings: tuple[str, ...] = ()
    # What the target found out when it checked the request. Only that target knows its type.
    terms: object = None
    # The part of the target that its jobs can use, such as one cluster or some of the cards.
    pool: str = ""
    # The commit of the checkout that it came from, and whether that had changes, if it was copied.
    git: tuple[str, bool | None] | None = None
    # The folder that has been copied, for `--snapshot` or to be sent to a host.
    project: str | None = None
    # With `--on a,b`, the revision that a job has while it is at each target. The first is empty.
    places: dict[str, str] = {}
    origin: HandedFrom | None = None
    # Only to be shown, also once its variables are deleted and its waits are over: the names that its submitter
    # gave, and the words for the jobs that it waits for, by option.
    variable_names: tuple[str, ...] = ()
    waits_for: dict[str, tuple[str, ...]] = {}
    # In a revised copy: the `Revision` as JSON, and what ends the name of its context file if that is its own.
    revision: str = ""
    variables_tag: str = ""

    @property
    def ids(self) -> range:
        return range(self.id, self.id + self.count)

    @property
    def targets(self) -> tuple[str, ...]:
        """All at which its jobs may be."""
        return tuple(self.places) or (self.spec.target,)

    def revision_to(self, changed: Submission) -> str:
        """What `revised` makes `changed` from. Its `variable_names` start with ours."""
        revision = Revision(
            fields={
                name: msgspec.to_builtins(value)
                for name, value in msgspec.structs.asdict(changed.spec).items()
                if value != getattr(self.spec, name)
            },
            terms=changed.terms,
            pool=changed.pool,
            variables_tag=changed.variables_tag,
            variable_names=changed.variable_names[len(self.variable_names) :],
        )
        return json.dumps(msgspec.to_builtins(revision), separators=(",", ":"))

    def revised(self, revision: str) -> Submission:
        """Of the submission as it was accepted."""
        if not revision:
            return self
        change = msgspec.convert(json.loads(revision), Revision)
        changed = msgspec.convert(change.fields, JobSpec)
        return replace(
            self,
            spec=replace(self.spec, **{name: getattr(changed, name) for name in change.fields}),
            terms=change.terms,
            pool=change.pool,
            revision=revision,
            variables_tag=change.variables_tag,
            variable_names=self.variable_names + change.variable_names,
        )


class StoredJob(Struct, kw_only=True, weakref=True, eq=False):
    """One job and how it stands now. Only the ledger changes it."""

    id: int
    submission: Submission
    name: str
    params: dict[str, str] = {}
    # Its line of a `--commands` file.
    line: str | None = None

    state: State = State.WAITING
    reason: str | None = None
    reason_code: str | None = None
    ended_at: float | None = None
    # Other jobs must end before this one may start.
    blocked: bool = False
    retries_left: int = 0
    resumes: int = 0
    # It has just failed, and its next attempt is not to start before this.
    due_at: float | None = None

    # What went wrong after it had ended.
    warnings: Sequence[str] = ()

    attempts: int = 0
    # Numbers the latest attempt's files. Unlike `attempts`, it also counts attempts that never started.
    serial: int = 0
    native_id: str | None = None
    # Of the attempt that is with a target, if there is one.
    life: Life | None = None

    @property
    def spec(self) -> JobSpec:
        return self.submission.spec

    @property
    def known_id(self) -> int:
        """The id that its program sees."""
        origin = self.submission.origin
        return origin.ids[self.id - self.submission.id] if origin else self.id

    @property
    def known_sweep(self) -> int:
        return self.submission.origin.submission if self.submission.origin else self.submission.id

    @property
    def known_attempt(self) -> int:
        origin = self.submission.origin
        return self.attempts + (origin.attempts[self.id - self.submission.id] if origin else 0)

    @property
    def unoffered(self) -> bool:
        """It waits in this queue, for its turn or for other jobs."""
        return self.state is State.WAITING and self.life is None and not self.due_at

    @property
    def waits_here(self) -> bool:
        """It waits, and in no other queue than this, which therefore knows why."""
        return self.state is State.WAITING and (self.life is None or self.life.packed)

    @property
    def ready(self) -> bool:
        """Whether it may be offered to its target."""
        return self.unoffered and not self.blocked

    @property
    def cancelling(self) -> bool:
        """A cancel was asked for, and takes effect when the open attempt has ended."""
        return self.life is not None and self.life.stop is not None and self.life.stop.cause == "cancelled"

    @property
    def stale(self) -> bool:
        """Its target has not answered lately, so `state` is only the last that was known."""
        return self.life is not None and self.life.clocks.stale

    @property
    def token(self) -> str:
        """Names the latest attempt, uniquely everywhere."""
        return self.token_of(self.serial)

    def token_of(self, serial: int) -> str:
        return f"{self.submission.tag}.{self.id}.{serial}"


class Wait(NamedTuple):
    """Why a job waits."""

    code: str
    reason: str


class Awaited(NamedTuple):
    """A job that another waits for."""

    id: int
    needs_success: bool
