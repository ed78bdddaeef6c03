"""Who is calling, and what they may see and do."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, cast

from gpuce.api.calls import Scope
from gpuce.api.types import DeviceView, JobView
from gpuce.daemon.settings import Source
from gpuce.daemon.usageview import usage_view
from gpuce.model.errors import Forbidden
from gpuce.model.job import Principal, StoredJob
from gpuce.system.groups import is_among
from gpuce.targets.target import Site

# What anyone on the machine may know of another's job. The rest is null.
_PUBLIC = frozenset(
    {"id", "user", "vo", "target", "host", "native_id", "state", "reason_code", "stale", "sweep", "priority"}
    | {"attempts", "node", "queue", "request", "gpus", "submitted_at", "started_at", "ended_at"}
)
# How a job's reason names the user whose turn it is. A subject is told of no other user.
_WHOSE_TURN = re.compile(r"kept for a job of [^;]*'s")


class Caller(NamedTuple):
    # Its subject is set only if that has been proven.
    principal: Principal
    # How often this very call has been made before, to daemons that did not answer.
    repeats: int
    settings: Source
    admin: bool
    # Those of its token. None for a caller on this machine.
    scopes: frozenset[str] | None = None

    def owns(self, job: StoredJob) -> bool:
        owner = job.submission.owner
        return owner.uid == self.principal.uid and self.principal.subject in (None, owner.subject)

    def may_see(self, job: StoredJob) -> bool:
        """Its private parts too."""
        return self.admin or self.owns(job)

    def must_be_admin(self, to: str) -> None:
        if not self.admin:
            raise Forbidden(f"only an administrator may {to}")

    def must_have(self, scope: Scope | None) -> None:
        """None is the scope of a call that is closed to tokens."""
        if self.scopes is None or scope == "any":
            return
        if scope is None:
            raise Forbidden("that cannot be done with a token")
        if scope not in self.scopes:
            raise Forbidden(f"the token lacks the scope {scope}")

    def redacted(self, job: StoredJob, view: JobView) -> JobView:
        if self.principal.subject is not None and view["reason_code"] == "devices" and view["reason"]:
            view = {**view, "reason": _WHOSE_TURN.sub("kept for their job", view["reason"])}
        if self.may_see(job):
            return view
        shown = cast(JobView, {key: value if key in _PUBLIC else None for key, value in view.items()})
        # An ending's reason may quote the command or a path.
        reason = view["reason"] if view["ended_at"] is None else None
        return {
            **shown,
            "name": "",
            "reason": reason,
            "command": [],
            "params": {},
            "warnings": [],
            "usage": usage_view(job, []),
        }

    def redacted_device(self, view: DeviceView, is_own: Callable[[int], bool]) -> DeviceView:
        """A subject sees only its own jobs, and a card's reason may name any user or program."""
        if self.principal.subject is None:
            return view
        own = list(filter(is_own, view["jobs"]))
        is_others = view["state"] in ("allocated", "busy") and not (own and own == view["jobs"])
        return {**view, "jobs": own, "reason": None if is_others else view["reason"]}


def is_admin(site: Site, uid: int) -> bool:
    return uid == 0 or is_among(site.settings.system.admins, uid)


def vo_of(caller: Caller, named: str | None, members: dict[str, tuple[str, ...]]) -> str | None:
    """Limits, weights and accounts go by the VO, so on a shared queue only an administrator's word is taken."""
    own = [vo for vo, names in members.items() if is_among(names, caller.principal.uid)]
    if named is None:
        return own[0] if own else None
    if not (named in own or caller.admin):
        raise Forbidden(
            f"the site does not list you in the VO {named[:60]!r}; "
            "leave it out, or ask an administrator to add you under [system.vos]"
        )
    return named
