"""The cluster's nodes and partitions."""

from __future__ import annotations

import re

from gpuce.model.traits import QueueTraits, Traits
from gpuce.targets.batch import (
    Card,
    Node,
    Shell,
)
from gpuce.targets.slurm.settings import SlurmSettings
from gpuce.targets.slurm.tables import columns, numbers, plain, rows, seconds_of

_OUT_OF_SERVICE = r"down|drain|fail|maint|future|inval|unknown|reserved|\*"


def inventory(shell: Shell, settings: SlurmSettings) -> list[Node]:
    fields = "NodeList", "StateLong", "Partition", "CPUs", "Memory", "Gres", "GresUsed", "Reason"
    listing = plain(shell)("sinfo", "--Node", "--noheader", "--all", columns(fields))
    queues: dict[str, list[str]] = {}
    nodes = {}
    for name, state, partition, cpus, megabytes, gres, used, reason in rows(listing, len(fields)):
        queues.setdefault(name, []).append(partition.rstrip("*"))
        nodes[name] = Node(
            name=name,
            cards=[
                *_cards(gres, used, settings.gres, "gpu"),
                *_cards(gres, used, settings.mic_gres, "mic"),
            ],
            cpus=int(cpus.rstrip("+")),
            # A site that does not schedule memory leaves it at 1.
            memory_bytes=int(megabytes.rstrip("+")) << 20 if megabytes != "1" else None,
            queues=queues[name],
            down=f"its node is {state}: {reason}" if re.search(_OUT_OF_SERVICE, state) else None,
        )
    return list(nodes.values())


def traits(shell: Shell) -> Traits:
    shell = plain(shell)
    config = dict(re.findall(r"^(\w+)\s*= (\S+)", shell("scontrol", "show", "config"), re.M))
    queues: dict[str, QueueTraits] = {}
    traits: Traits = {"queues": queues, "nodes": {}, "limits_cpu_time": False, "scales_time": False}
    fields = "NodeList", "Sockets", "Partition", "DefaultTime", "Time"
    listing = shell("sinfo", "--Node", "--noheader", "--all", columns(fields))
    for node, sockets, partition, usual, most in rows(listing, len(fields)):
        traits["nodes"][node] = {"sockets": int(sockets.rstrip("+"))}
        # A job that names no time gets the most, unless the partition has a default.
        default = seconds_of(most if usual == "n/a" else usual)
        queues[partition.rstrip("*")] = {"default_seconds": default, "most_seconds": seconds_of(most)}
    if "SLURM_VERSION" in config:
        traits["version"] = config["SLURM_VERSION"]
    if "VSizeFactor" in config:
        traits["limits_virtual_memory"] = config["VSizeFactor"] != "0"
    return traits


def _cards(gres: str, used: str, name: str, kind: str) -> list[Card]:
    """From `gpu:k20m:2(S:0),gpu:a100:2` and `gpu:k20m:1(IDX:0),gpu:a100:0(IDX:N/A)`."""
    entry = (
        rf"(?:^|,){re.escape(name)}(?::([^:,()]+|\(null\)))??(?::no_consume)?:(\d+)(?:\(([^)]*)\))?(?=,|$)"
    )
    taken = {
        model.replace("(null)", ""): (int(count), detail) for model, count, detail in re.findall(entry, used)
    }
    cards: list[Card] = []
    for model, count, _ in re.findall(entry, gres):
        in_use, detail = taken.get(model, (0, ""))
        indices = range(len(cards), len(cards) + int(count))
        busy = [index for index in numbers(detail) if index in indices]
        busy = busy if len(busy) == in_use else list(indices[:in_use])
        # Sites and NVML's detection often put the size in the name: a100_80gb, 3g.20gb.
        size = re.search(r".*(?<![\d])(\d+)gb\b", model.lower().replace("_", " "))
        cards += [
            Card(
                model=model or None,
                memory_bytes=int(size[1]) << 30 if size else None,
                state="allocated" if index in busy else "free",
                reason="held by a Slurm job" if index in busy else None,
                index=index,
                kind=kind,
            )
            for index in indices
        ]
    return cards
