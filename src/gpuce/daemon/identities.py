"""Whose word the system daemon takes for a job's grid identity."""

from __future__ import annotations

from gpuce.api.requests import JobRequest
from gpuce.daemon.access import Caller, vo_of
from gpuce.settings import Settings


def vo_members(settings: Settings) -> dict[str, tuple[str, ...]]:
    """A VO's front ends submit its jobs, so they need not be listed as its members too."""
    members, front_ends = settings.system.vos, settings.site.front_ends
    return {vo: (*members.get(vo, ()), *front_ends.get(vo, ())) for vo in members | front_ends}


def without_unproven_subject(params: JobRequest, caller: Caller, settings: Settings) -> JobRequest:
    """The job still runs, since BLAH's clients name the subject of any proxy that a user happens to have."""
    claimed = params["identity"]
    if caller.principal.subject is not None or not claimed["subject"]:
        return params
    if settings.site.trusts(caller.principal.uid, vo_of(caller, claimed["vo"] or None, vo_members(settings))):
        return params
    warning = (
        "the job's subject is ignored, since the site does not list your account under [site.front_ends]"
    )
    return {**params, "identity": {**claimed, "subject": None}, "warnings": [*params["warnings"], warning]}
