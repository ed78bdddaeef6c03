"""Whether a cluster can take a request, and in what words it is to be asked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gpuce.api.options import flag
from gpuce.model.allocation import room_for, wanted_seconds
from gpuce.model.errors import GpuceError, Refused
from gpuce.model.job import JobSpec
from gpuce.model.units import format_duration
from gpuce.targets.batch.attempts import BatchTerms
from gpuce.targets.batch.cluster import Cluster, Session
from gpuce.targets.batch.inventory import models_for
from gpuce.targets.batch.scheduler import Scheduler
from gpuce.targets.batch.shell import Shell
from gpuce.targets.target import (
    BY_SHEPHERD,
    EVERYWHERE,
    Approval,
    unexpressed,
)

_INVENTORY_SECONDS = 60
_PACKING = {"pack", "pack_time"}


def expressed_by(scheduler: Scheduler) -> frozenset[str]:
    shepherd = BY_SHEPHERD if scheduler.runs_shepherd else frozenset()
    # A sandbox's files and a snapshot's are in the state folder.
    if not scheduler.shared_folder:
        return scheduler.expresses | shepherd - {"sandbox", "snapshot"}
    return (
        scheduler.expresses | shepherd | (_PACKING if shepherd and "time" in scheduler.expresses else set())
    )


def check(
    cluster: Cluster, spec: JobSpec, environ: Mapping[str, str], dry_run: bool
) -> tuple[Approval, Scheduler]:
    """Also returns the scheduler that really is at the site. It blocks."""
    scheduler, warnings = cluster.scheduler, []
    try:
        scheduler, shell = cluster.session(environ)
        asked = _as_asked(cluster, scheduler, shell, spec)
        with _blaming_pack_time(spec):
            words = _words(cluster, scheduler, shell, asked)
        cluster.require_witness(words)
    except GpuceError as error:
        if not dry_run or isinstance(error, Refused):
            raise
        warnings.append(f"the request was not checked against {cluster.name}'s nodes: {error}")
        asked = _as_asked(cluster, scheduler, None, spec)
        words = _words(cluster, scheduler, None, asked)
    warnings += words.pop("warnings", [])
    terms = BatchTerms(
        words=words,
        max_array=min(words.pop("max_array", scheduler.max_array), cluster.settings.max_array),
        throttles=scheduler.throttles_arrays,
        runs_shepherd=scheduler.runs_shepherd,
        shepherd_in_sight=scheduler.runs_shepherd and words.get("shared_folder", scheduler.shared_folder),
    )
    if (spec.snapshot or spec.pack) and not terms["shepherd_in_sight"]:
        raise Refused(
            f"the target {cluster.name} cannot honour {'--pack' if spec.pack else '--snapshot'}, since its nodes "
            "do not share this machine's folders; leave that out, or use another target"
        )
    if spec.pack and asked.time:
        terms["pack"] = {"time": asked.time, "job_time": spec.time}
    pool = cluster.which(environ)
    return Approval(
        terms=terms, pool=pool, warnings=tuple(warnings), node_adds_variables=scheduler.runs_shepherd
    ), scheduler


@contextmanager
def _blaming_pack_time(spec: JobSpec) -> Iterator[None]:
    """A scheduler takes an allocation's limit for a job's."""
    try:
        yield
    except Refused as error:
        if not spec.pack:
            raise
        raise Refused(str(error).replace("--time", "--pack-time")) from None


def _as_asked(cluster: Cluster, scheduler: Scheduler, shell: Shell | None, spec: JobSpec) -> JobSpec:
    """What the scheduler is asked for: the job, or else one of its allocations."""
    if flags := ", ".join(map(flag, unexpressed(spec, EVERYWHERE | expressed_by(scheduler)))):
        raise Refused(
            f"the target {cluster.name} cannot honour {flags}; leave that out, or use another target"
        )
    if not spec.pack:
        return spec
    seconds, remedy = wanted_seconds(spec), "give a longer --pack-time"
    if shell and not spec.pack_time and (longest := scheduler.longest_time(shell, room_for(spec, spec.time))):
        seconds, remedy = min(seconds, longest), "give another --queue, or leave out --pack"
    if spec.time and spec.time >= seconds:
        limits = f"--time of {format_duration(spec.time)} does not fit in an allocation of {format_duration(seconds)}"
        raise Refused(f"a job with a {limits}; {remedy}")
    return room_for(spec, seconds)


def _words(cluster: Cluster, scheduler: Scheduler, shell: Shell | None, spec: JobSpec) -> dict[str, Any]:
    if scheduler.matches_nodes:
        return scheduler.resolve(shell, spec, None)

    def models(max_age: float) -> list[str] | None:
        nodes = cluster.inventory(Session(scheduler, shell), max_age) if shell else None
        if spec.gpus and nodes is not None and not any(node.cards for node in nodes):
            raise Refused(
                f"{cluster.name} has no GPU on any node; under [targets.{cluster.name}], {scheduler.without_gpus}"
            )
        return models_for(spec, nodes, cluster.settings, scheduler.matches_gpu_memory, cluster.name)

    try:
        suitable = models(_INVENTORY_SECONDS)
    except Refused as error:
        if shell is None:
            words = scheduler.resolve(None, spec, [spec.gpu_model] if spec.gpu_model else None)
            return {**words, "warnings": [str(error), *words.get("warnings", [])]}
        # A refusal must not rest on an old list.
        suitable = models(0)
    return scheduler.resolve(shell, spec, suitable)
