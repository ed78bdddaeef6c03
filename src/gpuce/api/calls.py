"""The calls: all that any front end can ask of the daemon.

The socket, the REST routes, the OpenAPI document and the HTTP client all follow from these rows. A new call
needs its parameters and a row here, and a handler in `daemon`.
"""

import time
from collections.abc import Callable, Sequence
from typing import (
    Annotated,
    Any,
    BinaryIO,
    Generic,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    TypeVar,
    get_args,
)

from gpuce.api import handover, identity, listing, publishing, types
from gpuce.api.parameters import Parameter
from gpuce.api.requests import COMMIT, JobRequest, RemoteJob

Params = TypeVar("Params")
Result = TypeVar("Result")

# The scopes of the WLCG's token profile, and `any` for a call that every valid token may make.
Scope = Literal["compute.read", "compute.create", "compute.modify", "compute.cancel", "any"]
Verb = Literal["cancel", "hold", "release", "suspend", "resume", "retry", "update", "purge"]
Stream = Literal["stdout", "stderr"]

PAGE_SIZE = 2000
LONGEST_WAIT = 30
# What a path or a query calls these parameters.
URL_NAMES = {"job": "id", "ids": "id", "states": "state", "target": "on"}


class RestRoute(NamedTuple):
    """Parameters that are not in the path are the query of a GET, and the JSON body of a POST."""

    method: Literal["GET", "POST"]
    path: str
    # Its name in the OpenAPI document and in the metrics.
    operation: str


class Call(Generic[Params, Result]):
    """A call with no `scope` is closed to tokens.

    On the socket every call is safe to repeat, since the daemon is told of repeats. Over HTTP it is not told,
    so a request that may have arrived is sent again only if the call is `repeatable`.
    """

    # Python sets this to the subscripted class.
    __orig_class__: object

    def __init__(
        self,
        name: str,
        description: str,
        scope: Scope | Callable[[Params], Scope] | None = None,
        route: RestRoute | None = None,
        repeatable: bool | Callable[[Params], bool] = True,
    ) -> None:
        self.name, self.description, self.route = name, description, route
        self._scope, self._repeatable = scope, repeatable

    @property
    def params(self) -> type[Params]:
        kind: type[Params] = get_args(self.__orig_class__)[0]
        return kind

    @property
    def result(self) -> object:
        return get_args(self.__orig_class__)[1]

    def scope(self, params: Params) -> Scope | None:
        return self._scope(params) if callable(self._scope) else self._scope

    def is_repeatable(self, params: Params) -> bool:
        return self._repeatable(params) if callable(self._repeatable) else self._repeatable


class _Deferred(Generic[Params]):
    """It has no instances. mypy infers last an argument whose type mentions a callable."""


# The parameters of a call. With `Params` alone, mypy would take a literal for a plain dict, not for the row's type.
Given: TypeAlias = Params | _Deferred[Callable[[Params], None]]


class NoParams(TypedDict):
    pass


# Submitting

SUBMIT = Call[JobRequest, types.Accepted]("submit", "Queue a job or a sweep.")
PREVIEW = Call[JobRequest, types.Preview]("preview", "Check a submission, and show what would be run.")


class RemoteSubmission(RemoteJob):
    nonce: str
    commit: Annotated[str | None, Parameter(None, pattern=COMMIT)]


SUBMIT_REMOTE = Call[RemoteSubmission, types.Accepted](
    "submit_remote", "Queue a job that came over REST.", "compute.create"
)
PREVIEW_REMOTE = Call[RemoteSubmission, types.Preview](
    "preview_remote", "Check a job that came over REST.", "compute.create"
)
MAY_SUBMIT = Call[NoParams, None](
    "may_submit", "Be refused as a submission would be, before its body is read.", "compute.create"
)


# Looking at jobs


class OneJob(TypedDict):
    job: str


class SomeJobs(TypedDict):
    ids: Annotated[list[str], Parameter(list, "Ids, ranges such as 12-40, and sweep:12")]


class JobFileParams(TypedDict):
    id: Annotated[str, Parameter(description="A job's id, or sweep:12")]


class JobFilter(TypedDict):
    """The jobs with these ids, or else all; then narrowed by the other keys."""

    ids: Annotated[list[str] | None, Parameter(None, "Ids, ranges such as 12-40, and sweep:12")]
    name: Annotated[str | None, Parameter(None)]
    states: Annotated[
        list[str], Parameter(list, schema=lambda: {"items": {"enum": get_args(types.StateName)}})
    ]
    older_than: Annotated[
        str | None, Parameter(None, "Only jobs that ended longer ago than this, such as 30d")
    ]
    user: Annotated[str | None, Parameter(None, "Only this user's jobs")]
    target: Annotated[str | None, Parameter(None, "Only the jobs of this target, or of several as a,b")]
    search: Annotated[str | None, Parameter(None, "Only jobs with this text in their name, in either case")]


def job_filter(
    ids: Sequence[str] | None = None,
    name: str | None = None,
    states: Sequence[str] = (),
    older_than: str | None = None,
    user: str | None = None,
    target: str | None = None,
    search: str | None = None,
) -> JobFilter:
    return {
        "ids": None if ids is None else list(ids),
        "name": name,
        "states": list(states),
        "older_than": older_than,
        "user": user,
        "target": target,
        "search": search,
    }


Strict = Annotated[bool, Parameter(True, "Whether an id that has no job is an error")]


class ListParams(JobFilter):
    after: Annotated[int, Parameter(0, least=0, most=10**18 - 1)]
    limit: Annotated[int, Parameter(200, least=1, most=PAGE_SIZE)]
    strict: Strict


class ListingParams(JobFilter):
    mine: Annotated[bool, Parameter(False, "Only your own jobs")]
    flat: Annotated[bool, Parameter(False, "A row for each job, in the order of their ids, as with `id`")]
    sort: Annotated[
        str | None,
        Parameter(None, "A row for each job, by a parameter or a key of `result`. -KEY is descending"),
    ]
    every_host: Annotated[bool, Parameter(False, "Also the queues of allocations that ended over a day ago")]
    page: Annotated[str | None, Parameter(None, "The `next` of the page before, or a `group` to start at")]
    limit: Annotated[int, Parameter(50, least=1, most=PAGE_SIZE)]
    strict: Strict
    cursor: Annotated[str | None, Parameter(None, "That of the last answer")]
    timeout: Annotated[float, Parameter(0, "How long to wait for a change", least=0, most=LONGEST_WAIT)]


def listing_params(wanted: JobFilter | None = None) -> ListingParams:
    """For the first page."""
    return {
        **(wanted or job_filter()),
        "mine": False,
        "flat": False,
        "sort": None,
        "every_host": False,
        "page": None,
        "limit": 50,
        "strict": True,
        "cursor": None,
        "timeout": 0,
    }


class SelectParams(JobFilter):
    unfinished: Annotated[bool, Parameter(False)]


class WaitParams(TypedDict):
    ids: Annotated[list[str], Parameter(list)]
    timeout: Annotated[float, Parameter(0, least=0, most=LONGEST_WAIT)]
    strict: Strict


JOBS = Call[ListParams, types.JobPage](
    "list_jobs",
    "A page of jobs, in the order of their ids. It has fewer than `limit` if they are large, so follow `next`.",
    "compute.read",
    RestRoute("GET", "/jobs", "list_jobs"),
)
RECENT = Call[NoParams, types.RecentJobs](
    "recent",
    "Up to 200 unfinished and recently ended jobs, and the number of others in each state.",
    "compute.read",
    RestRoute("GET", "/queue", "queue"),
)
LISTING = Call[ListingParams, listing.Listing](
    "listing",
    "A page of rows, in which a sweep is one: what runs, what waits, and then what has ended, newest first.",
    "compute.read",
    RestRoute("GET", "/listing", "listing"),
)
SHOW = Call[OneJob, types.JobHistory](
    "show",
    "A job, with its events and its use so far.",
    "compute.read",
    RestRoute("GET", "/jobs/{id}", "show"),
)
WHY = Call[OneJob, types.JobExplanation](
    "why",
    "A job after a fresh look, with `details` of what is in its way, or `advice` on what it lacked.",
    "compute.read",
    RestRoute("GET", "/jobs/{id}/why", "why"),
)
WHY_JOBS = Call[SomeJobs, types.JobsExplanation](
    "why_jobs",
    "Several jobs, such as a sweep's, grouped by why they failed or wait.",
    "compute.read",
    RestRoute("GET", "/why", "why_jobs"),
)
TAILS = Call[SomeJobs, list[types.JobTail]](
    "tails",
    "The `log_tail`, which a listing leaves out, of the first 200 of these jobs that have failed or were lost.",
    "compute.read",
    RestRoute("GET", "/tails", "tails"),
)
JOB_FILE = Call[JobFileParams, types.JobFileText](
    "job_file",
    "A job file that submits a job or a sweep again.",
    "compute.read",
    RestRoute("GET", "/jobfile", "job_file"),
)
LATEST = Call[NoParams, types.LatestJob](
    "latest",
    "The id of your own latest job, if you have any.",
    "compute.read",
    RestRoute("GET", "/latest", "latest"),
)
SELECT = Call[SelectParams, list[str]](
    "select", "The ids of your own jobs, as ranges.", "compute.read", RestRoute("GET", "/ids", "ids")
)
WAIT = Call[WaitParams, types.WaitResult](
    "wait",
    "Answers when the jobs have all ended, or after `timeout` seconds.",
    "compute.read",
    RestRoute("GET", "/wait", "wait"),
)


class DoorParams(OneJob):
    door: types.Door


ENTRANCE = Call[DoorParams, types.Entrance | None](
    "entrance", "How to get into a job of your own, or None while it does not run."
)


# Controlling jobs


class VerbParams(TypedDict):
    verb: Verb
    # When the user asked, so that a repeat of `retry` does not queue a job a second time.
    asked_at: Annotated[float, Parameter(time.time, rest=False)]
    options: Annotated[
        dict[str, Any],
        Parameter(dict, "For update and retry: job options to change. Null takes one away"),
    ]


class ControlParams(VerbParams, JobFilter):
    pass


class ControlJobParams(VerbParams, OneJob):
    pass


def _scope_of_verb(params: VerbParams) -> Scope:
    return "compute.cancel" if params["verb"] in ("cancel", "purge") else "compute.modify"


def _changes_nothing_twice(params: VerbParams) -> bool:
    return params["verb"] not in ("retry", "purge")


CONTROL = Call[ControlParams, types.Changed](
    "control",
    "Act on several jobs. Those that were named and cannot be acted on are listed as `problems`.",
    _scope_of_verb,
    RestRoute("POST", "/controls/{verb}", "control_jobs"),
    _changes_nothing_twice,
)
CONTROL_JOB = Call[ControlJobParams, types.Changed](
    "control_job",
    "Act on one job. If that cannot be done, the call is refused.",
    _scope_of_verb,
    RestRoute("POST", "/jobs/{id}/controls/{verb}", "control_job"),
    _changes_nothing_twice,
)


# For a queue that has handed jobs to this one

FOLLOW = Call[handover.FollowParams, handover.QueueNews](
    "follow",
    "The states of the jobs that another queue has handed over, with the receipts and logs of some.",
    "compute.read",
    RestRoute("POST", "/handed/follow", "follow"),
)
SETTLE = Call[handover.OneBatch, handover.BatchOutcome](
    "settle",
    "Whether a batch whose answer was lost has been stored. If it has not, it never will be.",
    "compute.create",
    RestRoute("POST", "/handed/settle", "settle"),
)
GIVE_BACK = Call[SomeJobs, list[str]](
    "give_back",
    "Cancel those of these jobs that wait for their first attempt and that no other waits for, and return their ids.",
    "compute.cancel",
    RestRoute("POST", "/handed/give-back", "give_back"),
)


# For jobs on hosts


class BringBackParams(SomeJobs):
    # In place of their project.
    folder: Annotated[str | None, Parameter(None)]


class OneTarget(TypedDict):
    target: str


BRING_BACK = Call[BringBackParams, types.BroughtBack](
    "bring_back", "Fetch what these jobs, and the others of their sweeps, have written on hosts."
)
ABANDON = Call[OneTarget, int]("abandon", "Give up the unfinished jobs of a host, and return how many.")


# Logs and sandboxes. A file crosses the socket as an open descriptor.


class LogParams(OneJob):
    stream: Stream


class OutputParams(OneJob):
    name: str


class OneUpload(TypedDict):
    upload: str


class UploadPart(OneUpload):
    name: str
    # Random. It names the file until the file is whole.
    part: str


class BeginUploadParams(UploadPart):
    size: Annotated[int, Parameter(least=0)]


class EndUploadParams(UploadPart):
    whole: bool
    executable: bool


OPEN_LOG = Call[LogParams, BinaryIO | None](
    "open_log",
    "A job's log, unless there is none yet or it is the file of standard output too.",
    "compute.read",
)
OUTPUTS = Call[OneJob, list[types.SandboxFile]](
    "outputs",
    "The files of an ended job's output sandbox.",
    "compute.read",
    RestRoute("GET", "/jobs/{id}/output", "list_output"),
)
OPEN_OUTPUT = Call[OutputParams, BinaryIO]("open_output", "One of a job's output files.", "compute.read")
BEGIN_UPLOAD = Call[BeginUploadParams, BinaryIO](
    "begin_upload", "A file to write an input to.", "compute.create"
)
END_UPLOAD = Call[EndUploadParams, None](
    "end_upload", "Keep that file if it is whole, and remove it otherwise.", "compute.create"
)
DISCARD_UPLOAD = Call[OneUpload, None]("discard_upload", "Remove an upload's files.", "compute.create")


# The machine and the site


class TargetParams(TypedDict):
    target: Annotated[str | None, Parameter(None)]
    # The client's environment, which may narrow the devices and says where a scheduler's commands are.
    environ: Annotated[dict[str, str], Parameter(dict, rest=False)]


class GpusParams(TargetParams):
    # Whether a machine with no devices is an error, which says what to do.
    required: Annotated[bool, Parameter(True, rest=False)]


class TargetsParams(TypedDict):
    names: list[str]


class DrainParams(TypedDict):
    what: str
    # None puts it back into service.
    reason: str | None
    # When it is to be out of service, in seconds since 1970, if not at once.
    at: Annotated[float | None, Parameter(None)]


class UsersParams(TypedDict):
    disk: Annotated[bool, Parameter(False, "Whether to measure disk use, which takes a while")]


class UsageParams(TypedDict):
    by: Annotated[list[str], Parameter(list, "Any of user, vo, model and target, and one of month and day")]
    since: Annotated[str | None, Parameter(None)]
    until: Annotated[str | None, Parameter(None)]
    month: Annotated[str | None, Parameter(None)]
    timezone: Annotated[str | None, Parameter(None)]


GPUS = Call[GpusParams, list[types.DeviceView]](
    "gpus",
    "Each device of a target, its state, and who or what is in the way.",
    "compute.read",
    RestRoute("GET", "/devices", "devices"),
)
TARGETS = Call[TargetsParams, list[types.TargetView]](
    "targets", "These targets, or else all that the settings name.", "compute.read"
)
USAGE = Call[UsageParams, types.UsageReport](
    "usage_report",
    "GPU-hours held, used and wasted, as `gpuce usage` reports them.",
    "compute.read",
    RestRoute("GET", "/usage", "usage"),
)
CORRECT_USAGE = Call[publishing.CorrectionParams, publishing.CorrectionResult](
    "correct_usage", "Find runs in the accounts, and correct or withdraw them."
)
OFFER = Call[TargetsParams, publishing.SiteOffer](
    "offer", "What the grid gets of these targets, or else of all that are open to it.", "compute.read"
)
USERS = Call[UsersParams, list[types.UserView]](
    "users",
    "Who holds and waits for what, with each user's fair share and disk use.",
    "compute.read",
    RestRoute("GET", "/users", "users"),
)
DRAIN = Call[DrainParams, list[str]](
    "drain", "Take devices or a target out of service, and return their names."
)
DOCTOR = Call[TargetParams, list[types.FindingView]]("doctor", "Check drivers, a target and the settings.")
SITE_FACTS = Call[NoParams, dict[str, object]]("site_facts", "The settings under `[site]`.", "compute.read")
SERVE_LIMITS = Call[NoParams, types.ServeLimits]("serve_limits", "The limits of the REST service.")
STATUS = Call[NoParams, types.DaemonStatus]("status", "The daemon's process and its jobs.", "compute.read")
STOP = Call[NoParams, int]("stop", "Stop the daemon, and return its pid.")


# Tokens


class AddTokenParams(TypedDict):
    # The client makes the token and sends its hash, so that repeating the call makes no second one.
    hashed: str
    user: str | None
    name: str
    scopes: list[str]
    # None is the usual life.
    seconds: float | None


class RevokeTokenParams(TypedDict):
    token_id: str


ADD_TOKEN = Call[AddTokenParams, None]("add_token", "Store a new token.")
TOKENS = Call[NoParams, list[types.TokenView]]("tokens", "Your tokens, or everyone's for an administrator.")
REVOKE_TOKEN = Call[RevokeTokenParams, None]("revoke_token", "Remove a token.")
WHOAMI = Call[NoParams, types.CallerView](
    "whoami", "Whom the token stands for, and the site's targets.", "any", RestRoute("GET", "/me", "me")
)


# Leases, bans and the audit log, all for administrators

LEASES = Call[NoParams, list[identity.LeaseView]](
    "leases", "The accounts that issuers map to, and their holders."
)
END_LEASE = Call[identity.EndLeaseParams, None]("end_lease", "Clear a pool account, and free it.")
BANS = Call[NoParams, list[identity.BanView]]("bans", "Who is banned.")
BAN = Call[identity.BanParams, int]("ban", "Shut someone out, and return how many jobs that cancelled.")
UNBAN = Call[identity.UnbanParams, None]("unban", "Let someone in again.")
AUDIT = Call[identity.AuditParams, list[identity.AuditEntry]]("audit", "The latest entries that match.")

CALLS: list[Call[Any, Any]] = [row for row in list(globals().values()) if isinstance(row, Call)]
