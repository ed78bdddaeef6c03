"""Slurm's generic resources (GRES), as its listings write them."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache

from gpuce.targets.batch import Card
from gpuce.targets.slurm.commands import numbers

SHARD = "shard"


@lru_cache(maxsize=4096)
def cards(gres: str, used: str, name: str, kind: str) -> tuple[Card, ...]:
    """From a node's `gpu:k20m:2(S:0),gpu:a100:2` and `gpu:k20m:1(IDX:0),gpu:a100:0(IDX:N/A)`."""
    taken = {model: (count, detail) for model, count, detail in entries(used, name)}
    models = entries(gres, name)
    shared = _with_shards_in_use(used, models) if kind == "gpu" else set()
    found: list[Card] = []
    for model, count, _ in models:
        in_use, detail = taken.get(model, (0, ""))
        indices = range(len(found), len(found) + count)
        held = [index for index in numbers(detail) if index in indices]
        held = held if len(held) == in_use else list(indices[:in_use])
        reasons = dict.fromkeys(shared, "shared by Slurm jobs") | dict.fromkeys(held, "held by a Slurm job")
        found += [
            Card(
                model=model or None,
                memory_bytes=memory_in(model),
                state="allocated" if index in reasons else "free",
                reason=reasons.get(index),
                index=index,
                kind=kind,
            )
            for index in indices
        ]
    return tuple(found)


def _with_shards_in_use(used: str, models: list[tuple[str, int, str]]) -> set[int]:
    """Slurm 22.05 writes `shard:a100:1(IDX:1)`, and later ones each card's part: `shard:a100:3(0/4,3/4)`."""
    types = [model for model, count, _ in models for _ in range(count)]
    shared: set[int] = set()
    for model, _, detail in entries(used, SHARD):
        own = [index for index, name in enumerate(types) if model in ("", name)]
        if detail.startswith("IDX:"):
            shared.update(numbers(detail))
        else:
            parts = re.findall(r"(\d+)/\d+", detail)
            own = list(range(len(types))) if len(parts) == len(types) else own
            shared.update(index for index, part in zip(own, parts, strict=False) if int(part))
    return shared


def entries(gres: str, name: str) -> list[tuple[str, int, str]]:
    """The type, count and detail of each of a node's entries of that name."""
    entry = rf"(?:^|,){re.escape(name)}(?::([^:,()]+|\(null\)))??(?::no_consume)?:(\d+)(K?)(?:\(([^)]*)\))?(?=,|$)"
    return [
        (model.replace("(null)", ""), int(count) << 10 * bool(kilo), detail)
        for model, count, kilo, detail in (re.findall(entry, gres) if name else ())
    ]


def counts(text: str, name: str) -> Counter[str]:
    """By type, from a job's `gres:gpu:a100:2`, `gres/gpu:2`, `gpu`, or `cpu=1,gres/gpu=2,gres/gpu:a100=2`."""
    entry = rf"(?:^|,)(?:gres[:/])?{re.escape(name)}(?::([^:,=]+))??(?:[:=](\d+))?(?=,|$)"
    found: Counter[str] = Counter()
    for model, count in re.findall(entry, text) if name else ():
        found[model] += int(count or 1)
    return found


def memory_in(name: str) -> int | None:
    """Sites and NVML's detection often put the size in a model's name: a100_80gb, 3g.20gb."""
    size = re.search(r".*(?<![\d])(\d+)gb\b", name.lower().replace("_", " "))
    return int(size[1]) << 30 if size else None
