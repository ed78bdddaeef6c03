"""LSF 10, with `bsub -gpu`. It assigns the devices, and sets their compute mode."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gpuce.model.device import ALLOCATED, FREE, UNHEALTHY, memory_suffices
from gpuce.targets.batch import (
    Assignment,
    Batch,
    Card,
    CommandFailed,
    JobSpec,
    Node,
    Shell,
    Status,
    Unreadable,
    site_word,
)
from gpuce.targets.batch.replies import if_told, number, size, tolerated
from gpuce.targets.batch.rows import around_spoilt, reading, require_asked
from gpuce.targets.lsf.common import AnyLSF, arrays_of, hosts, in_brief, mic_cards, resources, whose
from gpuce.targets.lsf.listings import NO_JOB, denials, hosts_from_table, jobs_from_json

_FIELDS = "jobid jobindex stat first_host exit_code exit_reason pend_reason job_name sub_cwd"
# LSF has one sentence for a cluster with no GPUs and for one that has just restarted.
_NOT_KNOWN = "Waiting for mbatchd|not have GPUs"
_MODES = {
    "0": "default",
    "shared": "default",
    "3": "exclusive_process",
    "exclusive_process": "exclusive_process",
}
# Where LSF has dropped a space from the driver's name: NVIDIAH10080GBHBM3, TeslaV100_SXM2_32GB.
_LOST_SPACE = re.compile(
    r"(NVIDIA|Tesla|GeForce|Quadro|Instinct|RTX|GTX|\dGB|[A-Z]\d00(?=\d+GB|PCI|NVL))(?=[^\W_])"
)
# The driver keeps some of an idle card's memory, and `gmem` is matched against what is free.
_FREE_WHEN_IDLE = 0.95


class LSF(AnyLSF):
    programs = (*AnyLSF.programs, "lsload")
    matches_gpu_memory = True
    # Where a cgroup renumbers the devices, this variable follows it, as the driver does.
    assignment = Assignment(variable="CUDA_VISIBLE_DEVICES", required=True)

    def nodes(self, shell: Shell) -> list[Node] | None:
        nodes, cards, amounts = hosts(shell), _cards(shell), {}
        # Only Xeon Phi cards are counted there, and a cluster need have no such resources at all.
        with suppress(CommandFailed, Unreadable):
            amounts = resources(shell)
        if cards is None:
            return None
        return [
            replace(node, cards=cards.get(node.name, []) + mic_cards(amounts.get(node.name, {})))
            for node, _ in nodes
        ]

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        memory = spec.gpu_mem
        if memory and shell is not None:
            # A card sold as 40G never has that much free, so the job would wait for ever.
            sizes = [
                card.memory_bytes or 0
                for cards in (if_told(self, shell, _cards) or {}).values()
                for card in cards
                if (not models or card.model in models) and memory_suffices(memory, card.memory_bytes)
            ]
            memory = min([memory, *(int(total * _FREE_WHEN_IDLE) for total in sizes)])
        return {"model": models and site_word(models[0].replace(" ", ""), "the GPU model"), "memory": memory}

    def directives(self, batch: Batch) -> list[str]:
        spec, memory = batch.spec, batch.words["memory"]
        # A key that is left out would be the site's, and by default LSF shares GPUs between jobs.
        keys = {
            "num": spec.gpus,
            "mode": "exclusive_process" if (spec.gpu_mode or "").startswith("exclusive") else "shared",
            "mps": "no",
            "j_exclusive": "yes",
            "gmodel": batch.words["model"],
            "gmem": memory and _amount(memory),
        }
        request = ":".join(f"{key}={value}" for key, value in keys.items() if value)
        return [f'-gpu "{request}"'] if spec.gpus else []

    def requirements(self, batch: Batch) -> dict[str, list[str]]:
        spec = batch.spec
        amounts = {"mem": spec.mem and _amount(spec.mem) + "B", "nmics": spec.mics}
        return {"rusage": [f"{name}={amount}/host" for name, amount in amounts.items() if amount]}

    @around_spoilt
    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        bjobs = "bjobs", *whose(shell), "-a", "-json", "-o"
        result = shell.run([*bjobs, f"{_FIELDS} gpu_alloc", *arrays_of(ids)], ok=None)
        if result.returncode and "gpu_alloc" in result.stderr.lower():  # Early releases lack the field.
            result = shell.run([*bjobs, _FIELDS, *arrays_of(ids)], ok=None)
        # An unknown id may be in the JSON alone, and still make the command fail.
        reply = result.stdout if result.stdout.lstrip()[:1] == "{" else tolerated(NO_JOB, result)
        with reading(reply):
            jobs = jobs_from_json(reply)
            require_asked("LSF", jobs, ids, denials(result.stderr))
        ended = [job for job in ids if job in jobs and jobs[job].state == "ended"]
        if ended and shell.about:
            # A shared site's accounts need LSF's times, which the JSON has only to the minute.
            rows = in_brief(shell, ended)
            for job in rows.keys() & ended:
                row = rows[job]
                jobs[job] = replace(
                    jobs[job], started_at=row.started_at, ended_at=row.ended_at, cpus=row.cpus
                )
        return jobs


def parse_cards(allocations: str, loads: str) -> dict[str, list[Card]]:
    """From `bhosts -gpu -w` and `lsload -gpuload -w`."""
    readings = {
        (host, row.get("gpuid")): row for host, rows in hosts_from_table(loads).items() for row in rows
    }
    return {
        host: [_card(row, readings.get((host, row["gpu_id"]), {})) for row in rows]
        for host, rows in hosts_from_table(allocations).items()
    }


def _cards(shell: Shell) -> dict[str, list[Card]] | None:
    result = shell.run(["bhosts", "-gpu", "-w"], ok=None)
    if re.search(_NOT_KNOWN, result.stdout + result.stderr):
        return None
    if not (allocations := tolerated(_NOT_KNOWN, result)).strip():
        return {}
    return parse_cards(allocations, shell("lsload", "-gpuload", "-w"))


def _card(row: Mapping[str, str], read: Mapping[str, str]) -> Card:
    state, reason = FREE, None
    if number(row["njobs"]):
        state, reason = ALLOCATED, "held by an LSF job"
    elif read.get("gpu_status", "ok") not in ("ok", "-"):
        state, reason = UNHEALTHY, f"LSF reports {read['gpu_status']}: {read.get('gpu_error', '-').strip()}"
    return Card(
        index=int(row["gpu_id"]),
        model=_LOST_SPACE.sub(r"\1 ", row["model"]),
        state=state,
        reason=reason,
        mode=_MODES.get(read.get("gpu_mode", "").lower().removesuffix(".0")),
        memory_bytes=size(read.get("gpu_mtotal")),
        memory_used_bytes=size(read.get("gpu_mused")),
        utilization=number(read.get("gpu_ut"), 100),
        temperature=number(read.get("gpu_temp")),
    )


def _amount(size: int) -> str:
    return f"{size >> 30}G" if size % (1 << 30) == 0 else f"{math.ceil(size / (1 << 20))}M"
