"""A job's nodes, tasks, CPUs and memory, as directives."""

from __future__ import annotations

import math

from gpuce.model.job import JobSpec


def directives(spec: JobSpec) -> dict[str, int | str | None]:
    """By sbatch's long option; None is left unsaid. The job's `native` words are given later, and so overrule these."""
    return {
        "nodes": spec.nodes,
        "cpus-per-task": spec.cpus,
        "mem": f"{math.ceil(spec.mem / (1 << 20))}M" if spec.mem else None,
    }
