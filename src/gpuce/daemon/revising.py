"""Checking a change to jobs' options, for `update` and `retry`, by the rules for a submission."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from gpuce.api.options import OPTIONS, OWNERS_ONLY, Options, flag
from gpuce.daemon import bounds, named, notifying, scripts, specs, variables
from gpuce.daemon.access import Caller
from gpuce.daemon.limits import within_limits
from gpuce.daemon.remote import notifiable, policy
from gpuce.formats.options import canonical, parse_options
from gpuce.model.context import Context
from gpuce.model.errors import Forbidden, GpuceError, Refused, TooLarge
from gpuce.model.job import JobSpec, StoredJob, Submission
from gpuce.model.states import State
from gpuce.queue.queue import Queue
from gpuce.settings import Settings
from gpuce.store.footprints import Footprint
from gpuce.store.jobs import Whose
from gpuce.system import disk, owners
from gpuce.targets import jobfiles
from gpuce.targets.host.options import options_for_host
from gpuce.targets.target import EVERYWHERE, unexpressed

_LONGEST_REVISION = 16 << 10
_UNSET = JobSpec()


def changes_asked(given: Mapping[str, Any], verb: str, caller: Caller, settings: Settings) -> Options:
    """The checked options, with None for those to take away. Nothing here depends on the jobs."""
    if given and verb not in ("update", "retry"):
        raise Refused(f"{verb} takes no job options")
    if verb == "update" and not given:
        raise Refused("what is to change? Give job options, such as --time 12h")
    # `canonical` passes over None.
    unset = canonical({name: "" for name, value in given.items() if value is None}, "options")
    changes = parse_options(canonical(given, "options")) | dict.fromkeys(unset)
    for name in changes:
        if OPTIONS[name].change == "never" or (name == "env" and changes[name] is None):
            raise Refused(
                f"{flag(name)} cannot be {'changed' if name != 'env' else 'taken away'}; "
                "`gpuce show ID --toml` writes a job file, which you can edit and submit"
            )
        if name in settings.forced() and name != "env":
            raise Refused(f"the site sets {flag(name)} for every job")
        if caller.scopes is not None and changes[name] is not None:
            policy.check_option(name, flag(name), settings.serve)
        if name in OWNERS_ONLY:
            caller.must_have("compute.create")
    if caller.scopes is not None:
        notifiable.check(changes.get("notify") or (), settings.serve)
    for variable, value in changes.get("env") or ():
        if value is None:
            raise Refused(f"env: the variable {variable} needs a value, as NAME=VALUE")
    return changes


class Reviser:
    """For one command. Jobs that were alike are checked once."""

    def __init__(self, queue: Queue, settings: Settings, caller: Caller, changes: Options) -> None:
        self.warnings: list[str] = []
        self._queue, self._home = queue, queue.site.home
        self._settings, self._caller, self.changes = settings, caller, changes
        self._revised: dict[tuple[int, str], Submission | GpuceError] = {}

    async def __call__(self, job: StoredJob) -> Submission:
        before = job.submission
        if (alike := (before.id, before.revision)) not in self._revised:
            try:
                with owners.on_behalf_of(before.owner.uid):
                    self._revised[alike] = await self._revise(job, before)
            except GpuceError as error:
                self._revised[alike] = type(error)(f"cannot change job {job.id}: {error}")
        if isinstance(after := self._revised[alike], GpuceError):
            raise after.with_traceback(None)
        bounds.check_options(after.spec, {name: len(value) for name, value in job.params.items()})
        if self._home.system:
            self._check_on_a_site(job, after)
        return after

    async def _revise(self, job: StoredJob, before: Submission) -> Submission:
        if (theirs := OWNERS_ONLY & self.changes.keys()) and not self._caller.owns(job):
            raise Forbidden(f"only its owner may change its {flag(min(theirs))}")
        if theirs and self._caller.scopes is not None:
            policy.allowed_target(before.spec.target, self._settings)
        target = self._queue.targets.get(before.spec.target)
        context, as_it_was = await asyncio.to_thread(self._contexts, before)
        spec = within_limits(
            self._spec(before.spec, context, target.expresses),
            before.owner,
            self._settings,
            self._home.system,
        )
        specs.check(spec)
        if self._caller.scopes is not None and set(spec.native) - set(before.spec.native):
            policy.check_option(
                "native", "words that go to the batch system as they are", self._settings.serve
            )
        bounds.check_options(spec, {})
        if beyond := unexpressed(spec, EVERYWHERE | target.expresses):
            raise Refused(f"the target {target.name} cannot honour {', '.join(map(flag, beyond))}")
        warnings = variables.check_size(spec, context) + specs.warnings(spec)
        if self.changes.get("notify"):
            await notifying.check(context, self._queue.site)
        approval = await target.check(spec, context, dry_run=False)
        if target.name != "local" and approval.pool != before.pool:
            raise Refused(f"that would move it to another of {target.name}'s clusters; submit it anew")
        self.warnings += [one for one in (*warnings, *approval.warnings) if one not in before.warnings]

        original = self._queue.store.submissions.get(before.id)
        names = dict.fromkeys([*before.variable_names, *(name for name, _ in self.changes.get("env", ()))])
        changed = replace(
            original,
            spec=spec,
            terms=approval.terms,
            pool=approval.pool,
            variables_tag=before.variables_tag if context == as_it_was else secrets.token_hex(6),
            variable_names=tuple(names),
        )
        if len(text := original.revision_to(changed)) > _LONGEST_REVISION:
            raise TooLarge(
                f"its changed options may have {_LONGEST_REVISION:,} characters in all; submit it anew"
            )
        after = original.revised(text)
        if context != as_it_was:
            await asyncio.to_thread(self._write_context, after, context)
        return after

    def _spec(self, old: JobSpec, context: Context, expresses: frozenset[str]) -> JobSpec:
        """It also puts changed variables into the context."""
        fields: dict[str, Any] = {
            name: getattr(_UNSET, name) if value is None else value
            for name, value in self.changes.items()
            if hasattr(_UNSET, name)
        }
        gpus, image = fields.get("gpus", old.gpus), fields.get("image", old.image)
        # At submission, what the site forces is left out of a job that has no GPUs or no image.
        gained = [*specs.DESCRIBE_GPUS] * bool(gpus and not old.gpus)
        gained += [*specs.NEED_IMAGE] * bool(image and not old.image)
        forced = self._settings.forced()
        fields |= {name: forced[name] for name in gained if name in forced}
        if gpus != old.gpus:
            for name, each in self._settings.per_gpu_for(old.target).items():
                if name not in forced and getattr(old, name) == (each * old.gpus or None):
                    fields.setdefault(name, each * gpus or None)
        moot = [*specs.DESCRIBE_GPUS, "share"] * (not gpus)
        moot += [*specs.NEED_IMAGE, "entrypoint"] * (not image)
        spec = replace(old, **{name: getattr(_UNSET, name) for name in moot} | fields)
        if (tasks := spec.tasks_per_node or 1) > 1 and fields.keys() & {"cpus", "tasks_per_node"}:
            spec = replace(spec, cpus=specs.cpus_for(tasks, spec.cpus, is_typed="cpus" in self.changes))
        if "notify" in self.changes:
            spec = notifying.with_urls_hidden(spec, context)
        if pairs := self.changes.get("env"):
            named.add(named.typed([*pairs, *forced.get("env", ())]), context)
        if "for_host" in context:
            context["for_host"]["options"] = options_for_host(self.changes, context["for_host"]["options"])
        spec = scripts.revised(
            spec, {name: fields[name] for name in self.changes if name in fields}, self._settings
        )
        return scripts.carried_if_unseen(spec, context, "sandbox" in expresses)

    def _check_on_a_site(self, job: StoredJob, after: Submission) -> None:
        owner, store = after.owner, self._queue.store
        growth = len(after.revision) - len(job.submission.revision) + len(after.spec.name or "")
        quota = bounds.StoreQuota.of(owner, self._settings.limits, shared=True)
        quota.check(Footprint(0, 0, growth, 0), [store.footprints.of(owner.uid)])
        longer = job.life is not None and (after.spec.time or 0) > (job.spec.time or float("inf"))
        if longer and job.spec.target == "local" and not self._caller.admin:
            # It may have been let go ahead of them only because it was short.
            waiting = [
                store.tallies.total(whose, [State.WAITING]).total() for whose in (Whose(), Whose(owner.uid))
            ]
            if waiting[0] > waiting[1]:
                raise Forbidden(
                    f"other users' jobs wait, so only an administrator can give job {job.id} more time"
                )

    # These block.

    def _contexts(self, submission: Submission) -> tuple[Context, Context]:
        """Two copies. Its owner can write the file, so it is checked like one that a client sends."""
        bounds.check_context(context := jobfiles.read_context(submission, self._home))
        return context, deepcopy(context)

    def _write_context(self, submission: Submission, context: Context) -> None:
        try:
            disk.write_json(jobfiles.context_file(submission, self._home), context, durable=True)
        except OSError as error:
            raise GpuceError(f"cannot store its variables: {error.strerror}") from None
