"""The JSON of the replies, for the OpenAPI document. Replies may have more keys in later releases."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpuce.model.states import State

Verb = Literal["cancel", "hold", "release", "suspend", "resume", "retry", "purge"]


class Problem(Struct):
    error: str


class Job(Struct):
    """As `gpuce show --json` prints it. Of another user's job, the private parts are empty or null."""

    id: int
    name: str
    user: str
    vo: str | None
    target: str
    native_id: str | None
    state: State
    reason: str | None
    reason_code: str | None
    stale: bool
    exit_code: int | None
    signal: int | None
    warnings: list[str]
    command: list[str]
    sweep: int | None
    params: dict[str, str]
    attempts: int
    node: str | None
    queue: str | None
    request: dict[str, Any]
    gpus: list[dict[str, Any]]
    submitted_at: str
    started_at: str | None
    ended_at: str | None
    usage: dict[str, Any]


class Page(Struct):
    """`next` is the `after` of the next page, or null on the last."""

    jobs: list[Job]
    next: int | None


class Queue(Struct):
    jobs: list[Job]
    others: dict[str, int]


class Accepted(Struct):
    """The jobs are `id` to `id + count - 1`."""

    id: int
    count: int
    sweep: bool
    target: str
    warnings: list[str]


class Preview(Struct):
    text: str
    jobs: list[dict[str, Any]]
    warnings: list[str]


class Selection(Struct, forbid_unknown_fields=True):
    """Ids, ranges and `sweep:N`, narrowed by name and state. `all` means all of your own jobs."""

    ids: Annotated[list[str], Meta(max_length=10_000)] | None = None
    name: str | None = None
    states: list[State] = []
    all: bool = False


class Changed(Struct):
    changed: list[str]
    count: int
    problems: list[str]


class Progress(Struct):
    done: bool
    counts: dict[str, int]
    failures: list[Job]


class File(Struct):
    name: str
    size: int
    executable: bool


class Identity(Struct):
    user: str
    subject: str | None
    vo: str | None
    admin: bool
    scopes: list[str]
    targets: list[str]
    default_target: str


class Usage(Struct):
    by: list[str]
    rows: list[dict[str, Any]]
    total: dict[str, Any]
    warnings: list[str]
