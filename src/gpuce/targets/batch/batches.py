"""Making a batch of jobs: its name, and an order for each of its tasks."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from gpuce.model.allocation import Allocation
from gpuce.model.attempt import BatchAllocation, Order
from gpuce.model.context import Context
from gpuce.model.job import StoredJob
from gpuce.shepherd.environment import named_variables
from gpuce.system import export
from gpuce.targets.batch.attempts import pack_folder, terms_of
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.scheduler import Batch, Scheduler
from gpuce.targets.orders import SUBMIT_DIR, order_for

# The attempts of one array are opened in one turn of the loop.
MAX_ARRAY = 1000


def names_for(job: StoredJob, serial: int) -> tuple[str, str]:
    """The name and tag of the batch that starts with this job."""
    tag = "g" + hashlib.sha256(f"{job.submission.tag}.{job.id}.{serial}".encode()).hexdigest()[:13]
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", job.spec.name or job.name).lstrip("0123456789_-")[:24]
    return f"{readable or 'job'}.{tag}", tag


def make_batch(
    cluster: Cluster,
    scheduler: Scheduler,
    jobs: Sequence[StoredJob],
    context: Context,
    own: str | None = None,
) -> Batch:
    """`own` is the owner's folder on the site's export, if the jobs' files are there. It blocks."""
    site, first = cluster.site, jobs[0]
    name, tag = names_for(first, first.serial)
    allocation: BatchAllocation = {
        "target": cluster.name,
        "assignment": msgspec.to_builtins(scheduler.assignment),
        "outer": cluster.outer(scheduler, context.get("environ", {})),
        "inbox": cluster.inbox(first.submission.owner.uid) if scheduler.shared_folder else None,
        "device_wait": float(cluster.settings.device_wait),
        "limit_command": scheduler.limit_command,
        "task_stopper": scheduler.task_stopper,
        "starts_bare": scheduler.starts_bare,
    }
    if first.spec.each_node:
        allocation["node_launcher"] = msgspec.to_builtins(scheduler.node_launcher)
    orders = [order_for(job, site.home, site.settings) for job in jobs]
    folder = f"{site.home.submission_folder(first.submission.id)}/{tag}"
    for job, order in zip(jobs, orders, strict=True):
        order["allocation"] = allocation
        if isinstance(job, Allocation):
            order["pack"] = {"folder": pack_folder(os.path.dirname(folder), job.pack), "serial": job.serial}
        if own:
            _move_paths(order, partial(export.as_nodes_see, site.home.root, own))
    return Batch(
        name=name,
        tag=tag,
        spec=first.spec,
        words=terms_of(first.submission)["words"],
        folder=export.as_nodes_see(site.home.root, own, folder) if own else folder,
        orders=orders,
        variables=[named_variables(order, context) for order in orders],
        settings=cluster.settings,
    )


def _move_paths(order: Order, moved: Callable[[str], str]) -> None:
    for key in "files", "context", "cwd", "stdout", "stderr":
        if path := order[key]:
            order[key] = moved(path)
    if "workspace" in order:
        order["workspace"]["folder"] = moved(order["workspace"]["folder"])
        if "script" in order and SUBMIT_DIR in (variables := order["script"]["variables"]):
            variables[SUBMIT_DIR] = moved(variables[SUBMIT_DIR])
    if "pack" in order:
        order["pack"]["folder"] = moved(order["pack"]["folder"])
    if "shared_logs" in order:
        order["shared_logs"] = list(map(moved, order["shared_logs"]))


def array_limit(job: StoredJob) -> int:
    return MAX_ARRAY if job.spec.pack else min(terms_of(job.submission)["max_array"], MAX_ARRAY)
