"""A job's nodes, tasks, CPUs and memory, as directives."""

from __future__ import annotations

import math
from contextlib import suppress

from gpuce.formats.sbatch.directives import parse_words
from gpuce.formats.sbatch.shape import MEMORY
from gpuce.model.errors import Refused
from gpuce.model.job import JobSpec


def directives(spec: JobSpec) -> dict[str, int | str | None]:
    """By sbatch's long option; None is left unsaid. The job's `native` words are given later, and so overrule these.

    A script's own directives go as they are. gpuce speaks only of what neither they nor the native words do.
    """
    scripts = spec.script.shape if spec.script else {}
    said = {**scripts, **native_options(spec)}
    ours: dict[str, int | str | None] = {}
    if not spec.shaped_by_script:
        ours |= {"nodes": spec.nodes, "ntasks-per-node": spec.tasks_per_node}
    # It is worked out elsewhere, but this is its place among the lines that a dry run shows.
    ours["gres"] = None
    if spec.cpus and not said.keys() & {"cpus-per-task", "cpus-per-gpu"}:
        tasks = _tasks_per_node(spec, said)
        # A script that only counts its tasks leaves their CPUs to the site.
        if not (spec.shaped_by_script and spec.cpus == tasks > 1):
            ours["cpus-per-task"] = math.ceil(spec.cpus / tasks)
    if spec.mem and not said.keys() & MEMORY:
        ours["mem"] = f"{math.ceil(spec.mem / (1 << 20))}M"
    return {**ours, **scripts}


def native_options(spec: JobSpec) -> dict[str, str]:
    """By sbatch's long option."""
    options = {}
    # What sbatch would not understand, it will refuse in its own words.
    with suppress(Refused):
        for option in parse_words((word, "--native") for word in spec.native):
            options[option.name] = option.value or ""
    return options


def _tasks_per_node(spec: JobSpec, said: dict[str, str]) -> int:
    """Slurm counts CPUs for each task, and gpuce for each node."""

    def count(name: str) -> int:
        return int(value) if (value := said.get(name, "")).isdecimal() else 0

    return (
        math.ceil(count("ntasks") / (count("nodes") or spec.nodes))
        or count("ntasks-per-node")
        or count("ntasks-per-gpu") * spec.gpus
        or spec.tasks_per_node
        or 1
    )
