"""A batch system, as builders and parsers. The runner does the rest; docs/plugins.md walks through it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Meta, Struct

from gpuce.model.attempt import Order, Receipt
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec
from gpuce.model.traits import Traits
from gpuce.settings.values import Duration, Size
from gpuce.targets.batch import launch
from gpuce.targets.batch.eachnode import NodeLauncher
from gpuce.targets.batch.shell import Shell

_State = Literal["waiting", "held", "running", "suspended", "ended", "unknown"]
_STATES = get_args(_State)


class BatchSettings(Struct, frozen=True, kw_only=True):
    """The settings of every batch target. A scheduler adds its own in a subclass."""

    # Shell lines for the node, such as `module load cuda`.
    setup: tuple[str, ...] = ()
    python: str = "python3"
    # The site's name for a model, by the name that users give; and each site name's memory.
    gpu_models: dict[str, str] = {}
    gpu_memory: dict[str, Size] = {}
    # Status is asked for this often, and less often while nothing changes.
    poll_interval: Duration = Duration(5)
    command_timeout: Duration = Duration(60)
    # How long a receipt, or a job that the scheduler does not list, is waited for.
    patience: Duration = Duration(90)
    # How long the shepherd waits on the node for devices that are not idle.
    device_wait: Duration = Duration(600)
    # The most jobs that are with the scheduler at once. The others wait in gpuce.
    max_queued: int = 5000
    # The most tasks in one array, for a site whose limit the scheduler does not tell.
    max_array: Annotated[int, Meta(ge=1)] = 1000


class Card(Struct, frozen=True, kw_only=True):
    """One device, as far as the scheduler knows it. `model` is the site's own word."""

    model: str | None = None
    memory_bytes: int | None = None
    state: str = "free"
    reason: str | None = None
    index: int | None = None
    uuid: str | None = None
    vendor: str | None = None
    kind: str = "gpu"
    # Its latest readings, where the scheduler collects any. Utilisation is from 0 to 1.
    mode: str | None = None
    utilization: float | None = None
    memory_used_bytes: int | None = None
    temperature: float | None = None


class Node(Struct, frozen=True, kw_only=True):
    """None is unknown, and then limits nothing."""

    name: str
    cards: Sequence[Card] = ()
    cpus: int | None = None
    memory_bytes: int | None = None
    queues: Sequence[str] | None = None
    # Why it takes no jobs at present.
    down: str | None = None


class Assignment(Struct, frozen=True, kw_only=True):
    """How the shepherd learns which devices are the job's. A vendor's own mask is always kept to.

    If nothing on the node names any, the shepherd picks idle ones and claims them.
    """

    # A variable that lists them, or one that names a file which does. Each word is a UUID or ends in an index.
    variable: str | None = None
    file_variable: str | None = None
    # The scheduler always assigns, so a job that was given nothing must fail rather than pick.
    required: bool = False
    # A variable that is set if the job has only a part of its card, so that other jobs are on it by right.
    share_variable: str | None = None
    # One with the scheduler's name for the node, which need not be the host's.
    node_variable: str | None = None


class Batch(Struct, frozen=True, kw_only=True):
    """What one submission to the scheduler runs: one job, or an array of tasks numbered from 1.

    Commands run in its folder, where the file `script` holds the `Handover`'s text. A task's own
    complaints should go to `log.TASK` there.
    """

    # Safe in any scheduler, and unique: a letter, then letters, digits, `_`, `-` and `.`. It ends in `tag`.
    name: str
    # Unique by itself: 14 lower-case letters and digits, starting with a letter.
    tag: str
    spec: JobSpec
    # What `Scheduler.resolve` returned.
    words: Mapping[str, Any]
    folder: str
    # One for each task. A scheduler may change their paths in `prepare`.
    orders: Sequence[Order]
    # For each task, the variables that it named. They may be secrets; `--dry-run` hides their values.
    variables: Sequence[Mapping[str, str]]
    settings: BatchSettings

    @property
    def size(self) -> int:
        return len(self.orders)

    def script(self, directives: Sequence[str], task: str = "1", folder: str | None = None) -> str:
        """A script that starts the shepherd.

        `task` is shell text for the task's number. `folder` is shell text for the batch's folder, such
        as `$PBS_O_WORKDIR`, unless the script starts in it.
        """
        return launch.script(directives, task, folder, self.settings.python, self.settings.setup)


class Handover(Struct, frozen=True):
    """A script or manifest, and the command that submits it. Users' text may stand only in the command."""

    text: str
    command: Sequence[str]
    # The command reads the text on its standard input.
    piped: bool = False


class Status(Struct, frozen=True):
    """How a job stands. One whose state the parser does not know is `unknown`, and keeps its last."""

    state: _State
    # The scheduler's own words.
    reason: str | None = None
    # If the scheduler ended it: timeout, oom, preempted, node_failure, cancelled or not_started.
    cause: str | None = None
    node: str | None = None
    # The job has ended, but is parked in the scheduler, as in an error state. The runner cancels it.
    parked: bool = False
    # These make the receipt where no shepherd runs, and overrule it under the system daemon.
    # The exit status is the batch script's, and a job that has not started has no times.
    exit_code: int | None = None
    signal: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    # What it holds on all of its nodes or, while it waits, asks for. None stands for what gpuce asked for.
    gpus: int | None = None
    cpus: int | None = None
    # The site's word, if all of its GPUs are of one model.
    gpu_model: str | None = None
    # Its time limit in seconds, where that is `--time` rounded up to minutes until somebody changes it.
    time_limit: float | None = None
    # Its name, and any field that names its folder. If this lacks the batch's tag, its `Origin` says whose it is.
    label: str | None = None
    # The scheduler cancelled it on its node, and not for its owner. If no shepherd ran, that node has failed.
    cancelled_by_site: bool = False
    # Why its part of the scheduler gave no answer, when others did. Its state is `unknown`, and it gets no control.
    unanswered: str | None = None
    # Where no shepherd runs, what `direct.answer_in` makes of the text that the job wrote to `$GPUCE_RESULT`.
    answer: Receipt | None = None

    def __post_init__(self) -> None:
        if self.state not in _STATES:
            raise ValueError(f"the state {self.state!r} is none of {', '.join(_STATES)}")


class Origin(Struct, frozen=True):
    """What a job's owner cannot change. Either field may show that a renamed job is gpuce's."""

    # Such as its script's path or its submit command, which would have the batch's tag.
    text: str = ""
    # The job is `shell.user`'s, and is the only one that can have been given its id between these times.
    submitted: tuple[float, float] | None = None


class Tracked(Struct, frozen=True):
    """An attempt that is with the scheduler."""

    native_id: str
    folder: str
    task: int
    # As the daemon sees it, whatever `prepare` changed.
    order: Order
    status: Status


class Scheduler(ABC):
    """Methods run in threads, and may block on `shell`. They keep no state, since the daemon may be killed.

    Any exception but Refused means that nothing was learnt: jobs keep their last state, marked stale.
    """

    Settings: ClassVar[type[BatchSettings]] = BatchSettings
    # The fields of `JobSpec` that it honours, besides those of the daemon and the shepherd.
    expresses: frozenset[str] = frozenset({"gpus"})
    # What `control` can do, of cancel, hold, release, suspend and resume.
    verbs: frozenset[str] = frozenset({"cancel"})
    # The commands that `doctor` looks for.
    programs: tuple[str, ...] = ()
    # How the variables begin that it sets for a job. They reach the program, and never a nested submission.
    # One that ends in `=` is a whole name.
    job_variables: tuple[str, ...] = ()
    # The variables that tell its commands which cluster is meant. They are always kept.
    site_variables: tuple[str, ...] = ()
    # The most tasks in an array, or 1 if it has none. `resolve` may return a site's own as `max_array`.
    max_array: int = 1
    # It applies `spec.max_running` to an array.
    throttles_arrays: bool = False
    # It can ask for an amount of GPU memory. Otherwise the runner turns the amount into models.
    matches_gpu_memory: bool = False
    # Its `resolve` finds the nodes and models for a request. The runner then makes no check, and passes no `models`.
    matches_nodes: bool = False
    # The target's name in the settings, for messages. The runner sets it.
    target: str = "the cluster"
    # False if it gives whole nodes, and knows nothing of their cards.
    counts_gpus: bool = True
    # False if the command runs directly, as in a pod. `Status` and `collect` then give the receipt and logs.
    runs_shepherd: bool = True
    # False if nodes do not see the state folder. The job then gets only the variables that it named.
    # `resolve` may say so for one submission, as `shared_folder`.
    shared_folder: bool = True
    assignment: Assignment = Assignment()
    # With one, and with `each_node` in `expresses`, a program can be started on all of a job's nodes.
    node_launcher: NodeLauncher | None = None
    # Shell text by which a job asks for its own `Status.time_limit`, on its node. It prints that, and may add
    # the time used, each as seconds or `[[DAYS-]HOURS:]MINUTES:SECONDS`. The limit may be `UNLIMITED`.
    limit_command: str | None = None
    # Its program that starts tasks and would kill them on SIGTERM, and shell text that sends them SIGTERM instead.
    # That gets the pids of the job's such programs on its node, and prints those whose tasks it has found.
    task_stopper: tuple[str, str] | None = None
    # It has a `set_time_limit`. That needs a `limit_command`, by which a shepherd learns of the change.
    sets_time_limits: bool = False
    # It has an `entry`, so `attach` and `forward` work.
    enters_jobs: bool = False
    # The script starts with no login shell, and with only PATH, HOME, USER and LOGNAME of the submitter's.
    # Its other variables are then from the site's prologs and plug-ins, and all reach the program.
    starts_bare: bool = False
    # A pattern for the submit command's words when it has not reached the scheduler. Any other failure is a refusal.
    transient: str = r"(connection|operation) timed out|unable to contact|cannot connect|connection refused"
    # One for those that mean it has too many jobs. The runner offers fewer, and the others wait in gpuce.
    full: str | None = None
    # Which of its settings to try where no node is seen to have a GPU.
    without_gpus: str = "name them, if the site has its own word for them"
    # False if its accounting cannot overrule a program that exited by itself, and so need not be asked.
    history_overrules_exits: bool = True
    # Root may see the jobs of `shell.user`. The system daemon then asks for their status and history as root.
    answers_root: bool = False
    # One call covers all of `shell.users`, and no user's job can spoil its answer for the others.
    lists_many_users: bool = False

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def dialect(self, shell: Shell) -> Scheduler:
        """The scheduler that really is at this site, for a name that may mean several."""
        return self

    def witness(self, shell: Shell, words: Mapping[str, Any]) -> Shell:
        """With `answers_root`: root's shell, made fit to see jobs for which `resolve` returned `words`.

        Raises Refused, with what the site must change, if they would be hidden from it.
        """
        return shell

    @abstractmethod
    def inventory(self, shell: Shell) -> list[Node] | None:
        """All nodes, or None if this user may not know."""

    def traits(self, shell: Shell) -> Traits:
        """What GLUE publishes of it besides its nodes, as far as it can be asked."""
        return {}

    def users_variables(self, environ: Mapping[str, str]) -> list[str]:
        """Those that begin like `job_variables`, but that the submitter has set, and no job around the submitter."""
        return []

    def longest_time(self, shell: Shell, spec: JobSpec) -> float | None:
        """The highest `time` that the site allows such a job, if it tells. It bounds the allocations of `--pack`."""
        return None

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        """The request in the site's words, as JSON data. Raises Refused for one that would never run.

        `models` are the site's models that will do, best first, or None if any will. `shell` is None in
        a dry run that cannot reach the scheduler. Texts under the key `warnings` go to the user.
        """
        return {"models": models}

    @abstractmethod
    def render(self, batch: Batch) -> Handover:
        """Does no I/O. It must turn the scheduler's own reruns off."""

    def prepare(self, shell: Shell, batch: Batch) -> None:  # noqa: B027
        """Writes any further files into the batch's folder, before the orders are written."""

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        """The native id of each task."""
        reply = shell(*handover.command, stdin="script") if handover.piped else shell(*handover.command)
        return self.parse_ids(reply, batch.size)

    @abstractmethod
    def parse_ids(self, reply: str, size: int) -> list[str]:
        """The native id of each task, from what the submit command printed."""

    @abstractmethod
    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        """The native id of each task of the batch with this name, or None if there certainly is none.

        `shell.cwd` is the batch's folder.
        """

    def find_ended(self, shell: Shell, name: str, size: int) -> list[str] | None:
        """The same from its accounting. The system daemon asks this before it believes that a batch never ran."""
        return None

    @abstractmethod
    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        """With one command for all. Jobs that the scheduler does not list are left out."""

    def expected_start(self, shell: Shell, native_id: str) -> float | None:
        """When it plans to start a job that waits, if it tells. Only `gpuce why` asks."""
        return None

    def history(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        """The same from its accounting, for jobs that have left the listing."""
        return {}

    def origins(self, shell: Shell, statuses: Mapping[str, Status]) -> dict[str, Origin]:
        """For jobs of `status` or `history` whose labels lack their tags. One that is left out is not gpuce's."""
        return {}

    @abstractmethod
    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        """Cancelling a job that has ended, or is unknown, is no error."""

    def set_time_limit(self, shell: Shell, ids: Sequence[str], seconds: float) -> None:
        """For jobs that wait or run."""
        raise NotImplementedError

    def entry(self, shell: Shell, native_id: str) -> list[str] | None:
        """The words to put before a command, so that it runs on the node of the job's script. None unless that runs.

        The job's owner runs them, in `shell.environ`. The command needs no terminal and no devices, but its standard
        input and output must carry any bytes, at once and unchanged.
        """
        raise NotImplementedError

    def collect(self, shell: Shell, attempts: Sequence[Tracked]) -> None:  # noqa: B027
        """Without a shared folder: brings logs and receipts to their orders' paths. Follows each status call."""

    def forget(self, shell: Shell, ids: Sequence[str]) -> None:  # noqa: B027
        """These jobs' endings are stored, so what the scheduler keeps of them may go."""


def site_word(text: str, what: str) -> str:
    """Text that is about to stand in a directive, where only a plain word is safe."""
    if not re.fullmatch(r"[A-Za-z0-9_][\w.+-]*", text, re.ASCII):
        raise Refused(f"{what} {text!r} cannot be said to this scheduler; use letters, digits and . _ + -")
    return text
