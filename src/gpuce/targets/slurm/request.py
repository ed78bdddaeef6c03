"""A job in the words of `sbatch`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict, cast

from gpuce.shepherd import probe
from gpuce.targets.batch import Batch, Handover, JobSpec, Shell
from gpuce.targets.batch.replies import log_to
from gpuce.targets.slurm import gres, shape
from gpuce.targets.slurm.commands import items, on
from gpuce.targets.slurm.nodes import clusters_in
from gpuce.targets.slurm.settings import SlurmSettings

_GPU_OPTIONS = "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"


class Words(TypedDict, total=False):
    """What was found out about a request, which is kept with its submission."""

    # The type of its GPUs, or of its shards if it has a number of those.
    model: str | None
    shards: int
    # The partition that gpuce has chosen, and the job's constraint together with its model's features.
    partition: str
    constraint: str
    clusters: str
    # The generic resources that it asks for in Slurm's own words.
    gres: list[str]
    max_array: int
    warnings: list[str]


def options(spec: JobSpec, environ: Mapping[str, str]) -> dict[str, str]:
    """What the job says by sbatch's long options, each from the place that sbatch lets win."""
    exported = {name: environ.get(f"SBATCH_{name.upper()}") for name in (*_fields(spec), "reservation")}
    exported["clusters"] = clusters_in(environ)
    said = {name: value for part in (exported, _fields(spec)) for name, value in part.items() if value}
    return {**(spec.script.shape if spec.script else {}), **said, **shape.native_options(spec)}


def _fields(spec: JobSpec) -> dict[str, str | None]:
    return {"partition": spec.queue, "account": spec.account, "qos": spec.qos, "constraint": spec.constraint}


def asks_for_gpus(spec: JobSpec, settings: SlurmSettings) -> bool:
    """Whether it does so in Slurm's own words, so that gpuce must add none."""
    said = options(spec, {})
    return (
        spec.gpus_by_script
        or any(name in said for name in _GPU_OPTIONS)
        or any(_has_gpus(said.get(name, ""), settings) for name in ("gres", "tres-per-task"))
    )


def _has_gpus(resources: str, settings: SlurmSettings) -> bool:
    return any(gres.counts(resources, name) for name in (settings.gres, gres.SHARD, "mps", "none"))


def common_words(spec: JobSpec, environ: Mapping[str, str], settings: SlurmSettings) -> Words:
    """Those that do not depend on the nodes."""
    said = options(spec, environ)
    exported = [one for one in items(environ.get("SBATCH_GRES", "")) if not _has_gpus(one, settings)]
    return {"clusters": said.get("clusters", ""), "gres": items(said["gres"]) if "gres" in said else exported}


def render(batch: Batch, settings: SlurmSettings) -> Handover:
    spec, words = batch.spec, cast(Words, batch.words)
    throttle = f"%{spec.max_running}" if spec.max_running else ""
    folder, task = "$SLURM_SUBMIT_DIR", "${SLURM_ARRAY_TASK_ID:-1}"
    log, own_log = "log.%a" if batch.size > 1 else "log.1", []
    if probe.VARIABLE in batch.variables[0]:
        # Slurm starts no script whose log it cannot open, and a probe's must run in order to say why not.
        log, own_log = "/dev/null", [log_to(folder, task)]
    directives = [
        *_directives(spec, words, settings),
        *[f"--array=1-{batch.size}{throttle}"] * (batch.size > 1),
        f"--output={log}",
        "--no-requeue",
    ]
    text = batch.script([*(f"#SBATCH {one}" for one in directives), *own_log], task, folder)
    # The name goes last, so that no native argument can make the job unfindable.
    ours = ["--export=ALL", "--export-file=exported", "--chdir=.", f"--job-name={batch.name}"]
    return Handover(text, ["sbatch", "--parsable", *_arguments(spec, words, settings), *ours, "script"])


def trial(spec: JobSpec, words: Words, settings: SlurmSettings) -> list[str]:
    """The command that asks whether Slurm would take the job."""
    asked = *_directives(spec, words, settings), *_arguments(spec, words, settings)
    return ["sbatch", "--test-only", *asked, "--wrap=true"]


def _directives(spec: JobSpec, words: Words, settings: SlurmSettings) -> list[str]:
    values = {
        **shape.directives(spec),
        # With other resources, it has text of the user's, and so is an argument.
        "gres": not words.get("gres") and ",".join(_own_gres(spec, words, settings)),
        # Without one, a script's own word for no limit stands.
        **({"time": clock(spec.time)} if spec.time else {}),
        "nice": -spec.priority,
    }
    directives = [f"--{name}={value}" for name, value in values.items() if value]
    # Slurm would put more jobs on a node than it has cards, since it does not know of them.
    uncounted = spec.gpus and not settings.gres and not asks_for_gpus(spec, settings)
    return directives + ["--exclusive"] * bool(uncounted and "oversubscribe" not in options(spec, {}))


def _arguments(spec: JobSpec, words: Words, settings: SlurmSettings) -> list[str]:
    """Of each option, sbatch keeps only the last. So those that add to the job's own words come after them."""
    theirs = words.get("gres", [])
    last = {
        "partition": words.get("partition"),
        "constraint": words.get("constraint"),
        "gres": theirs and ",".join([*theirs, *_own_gres(spec, words, settings)]),
    }
    first, after = (
        [f"--{name}={value}" for name, value in one.items() if value] for one in (_fields(spec), last)
    )
    return [*first, *spec.native, *after, *on(words.get("clusters", ""))]


def _own_gres(spec: JobSpec, words: Words, settings: SlurmSettings) -> list[str]:
    entries = []
    if spec.gpus and settings.gres and not asks_for_gpus(spec, settings):
        name, count = (gres.SHARD, words["shards"]) if "shards" in words else (settings.gres, spec.gpus)
        entries.append(":".join(filter(None, [name, words.get("model"), str(count)])))
    if spec.mics and not gres.counts(",".join(words.get("gres", [])), settings.mic_gres):
        entries.append(f"{settings.mic_gres}:{spec.mics}")
    return entries


def for_sbatch(shell: Shell, spec: JobSpec) -> Shell:
    """Without the variables by which sbatch would override a part of the request."""
    names = ["GRES", "ARRAY_INX", "OUTPUT", "ERROR", "REQUEUE", "WAIT", *_GPU_OPTIONS]
    names += ["SIGNAL"] * bool(spec.signal)
    names += ["TIMELIMIT"] * bool(spec.time) + ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"] * bool(spec.mem)
    overriding = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    return replace(
        shell, environ={name: value for name, value in shell.environ.items() if name not in overriding}
    )


def clock(seconds: float) -> str:
    """Slurm counts whole minutes. The shepherd keeps to the exact limit."""
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{f'{hours // 24}-' if hours >= 24 else ''}{hours % 24:02}:{minutes:02}:00"
