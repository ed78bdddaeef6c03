"""`[limits]` and `[system]`, which only the site's file may set."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from gpuce.model.job import Principal
from gpuce.settings.values import Duration, Size


class Limit(Struct, frozen=True, kw_only=True):
    # The most that is in use at once.
    gpus: int | None = None
    cpus: int | None = None
    mem: Size | None = None
    # The most unfinished jobs that are not running, and the longest job.
    waiting: int | None = None
    time: Duration | None = None
    # What a user may have in the store, ended jobs included. `daemon/bounds.py` has the system daemon's defaults.
    stored_jobs: int | None = None
    stored_submissions: int | None = None
    stored_size: Size | None = None
    # The input files that one submission may have copied.
    input_size: Size | None = None
    # With twice the weight, a user is due twice the GPU-hours.
    weight: Annotated[float, Meta(gt=0)] | None = None


class Limits(Limit, frozen=True, kw_only=True):
    """Its own fields are for each user who has no others. A VO's are for all its jobs together."""

    users: dict[str, Limit] = {}
    vos: dict[str, Limit] = {}

    def of_user(self, owner: Principal) -> Limit:
        own = structs.asdict(self.users.get(owner.user, Limit())) if self.users else {}
        return structs.replace(self, **{name: value for name, value in own.items() if value is not None})

    def longest_job(self, owner: Principal) -> float | None:
        return min(
            (float(limit.time) for limit in (self.of_user(owner), self.of_vo(owner)) if limit.time),
            default=None,
        )

    def of_vo(self, owner: Principal) -> Limit:
        return self.vos.get(owner.vo or "", Limit())


NO_LIMITS = Limits()


class SystemSettings(Struct, frozen=True):
    # Who, besides root, may see and control all jobs: users' names, and groups' names after an `@`.
    admins: tuple[str, ...] = ()
    # GPU-hours count half towards fairness after this long.
    half_life: Duration = Duration(86400)
    # Each VO's members, written as `admins` is. A job that names no VO is of its owner's first.
    vos: dict[str, tuple[str, ...]] = {}
    # The longest grace, and how long after its grace a job may take to clear up before it is ended by force.
    max_overrun: Duration = Duration(600)
    # A folder that a batch system's nodes see, for batch jobs' files. Without it, they must see the state folder.
    shared_folder: Annotated[str, Meta(pattern="^/")] | None = None
    # Job options that users cannot override.
    force: dict[str, Any] = {}
    # The part of this machine's CPUs and memory that is kept for jobs with GPUs, in equal shares for each GPU.
    kept_for_gpus: Annotated[float, Meta(ge=0, le=1)] = 0.5
    # Whether a user's own queue may give out this machine's GPUs.
    private_queues: bool = True
    # The connections that one user may have open. Root has no limit.
    max_connections: Annotated[int, Meta(gt=0)] = 1024
