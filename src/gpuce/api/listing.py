"""The JSON of a listing, in which a sweep is one row."""

from typing import Literal, NotRequired, TypedDict

from gpuce.api.types import JobView, Resources, StateName

# In the order in which they are listed. A sweep is in the first that one of its jobs is in.
RowGroup = Literal["running", "waiting", "ended"]


class SweepView(TypedDict):
    """Of another user's sweep, the name and the parameters are empty."""

    id: int
    # With its placeholders, as in `lr-{lr}`.
    name: str
    user: str
    # That of its first job, and all at which it has jobs.
    target: str
    targets: NotRequired[list[str]]
    host: str | None
    # That of its most active job or, once all have ended, of its worst.
    state: StateName
    # Whether the target of one of its running jobs, or of the next, is out of reach.
    stale: NotRequired[bool]
    # Of its jobs that have not been purged, in all and by state. The most telling state comes first.
    count: int
    counts: dict[str, int]
    # The names of its parameters.
    params: list[str]
    # What its first job asks for on each node, and the GPUs that its running jobs have asked for together.
    request: Resources
    gpus_running: int
    # Why the first of its waiting jobs waits, or else why the first that is held is.
    reason: str | None
    reason_code: str | None
    # An estimate, from how long its jobs have taken and how many are running. Held jobs are left out.
    seconds_left: float | None
    # None has succeeded yet, so the estimate takes each to run for its whole time limit.
    left_at_most: bool
    # For its owner: how such a sweep would run better.
    hint: NotRequired[str | None]
    submitted_at: str
    started_at: str | None
    ended_at: str | None


class ListingRow(TypedDict):
    """It has either a `job` or a `sweep`."""

    id: int
    group: RowGroup
    job: JobView | None
    sweep: SweepView | None
    # How long a job has run, in all of its attempts. For a sweep, from its start until its end, or until now.
    seconds: float | None


class Listing(TypedDict):
    """`next` is the `page` that follows, or null on the last."""

    rows: list[ListingRow]
    next: str | None
    # All jobs by state. Only `user` and `mine` narrow these.
    counts: dict[str, int]
    # The sweep whose jobs the rows are, if `ids` names one sweep and nothing else.
    sweep: SweepView | None
    # On a shared site, the cards that each user holds outside the queue.
    gpus_outside: dict[str, int]
    # Give it back with a `timeout`, to be answered when a job has changed.
    cursor: str
