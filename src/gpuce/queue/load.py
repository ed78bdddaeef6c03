"""What open attempts hold between them, which the site's limits are held against."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from gpuce.model.job import JobSpec, StoredJob

Resource = Literal["gpus", "cpus", "mem"]
RESOURCES: dict[Resource, str] = {"gpus": "GPUs", "cpus": "CPUs", "mem": "memory"}


def asked_for(spec: JobSpec) -> dict[Resource, int]:
    """On all its nodes. A job that names no CPUs still runs on one."""
    nodes = spec.nodes
    return {"gpus": spec.gpus * nodes, "cpus": (spec.cpus or 1) * nodes, "mem": (spec.mem or 0) * nodes}


def held_by(job: StoredJob) -> dict[Resource, int]:
    held = asked_for(job.spec)
    if job.life is not None and job.life.gpus is not None:
        held["gpus"] = job.life.gpus
    return held


class Load:
    def __init__(self) -> None:
        self.attempts_of_submission: Counter[int] = Counter()
        self.of_user: Counter[tuple[int, Resource]] = Counter()
        self.of_vo: Counter[tuple[str | None, Resource]] = Counter()

    def add(self, job: StoredJob, sign: int = 1) -> None:
        if job.life is not None and job.life.packed:
            return
        submission, owner = job.submission, job.submission.owner
        for resource, amount in held_by(job).items():
            self.of_user[owner.uid, resource] += sign * amount
            self.of_vo[owner.vo, resource] += sign * amount
        self.attempts_of_submission[submission.id] += sign
        if not self.attempts_of_submission[submission.id]:
            del self.attempts_of_submission[submission.id]
