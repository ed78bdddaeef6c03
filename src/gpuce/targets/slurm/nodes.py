"""A cluster's nodes and partitions. They come from `scontrol`, since `sinfo --Node` takes quadratic time."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuce.model.traits import Traits
from gpuce.targets.batch import Node, Shell
from gpuce.targets.slurm import gres
from gpuce.targets.slurm.commands import config, items, records, show
from gpuce.targets.slurm.settings import SlurmSettings

_NODE_FIELDS = (
    *("NodeName", "CPUTot", "RealMemory", "Sockets", "AvailableFeatures"),
    *("Gres", "GresUsed", "State", "Partitions"),
)
_PARTITION_FIELDS = (
    *("PartitionName", "Default", "State", "RootOnly", "ReqResv", "TotalNodes", "TRES"),
    *("DefaultTime", "MaxTime", "MaxNodes", "AllowAccounts", "DenyAccounts", "AllowQos", "DenyQos"),
)
_OUT_OF_SERVICE = {
    *("down", "drain", "fail", "maint", "maintenance", "reserved"),
    *("future", "inval", "invalid_reg", "unknown", "not_responding"),
}


class Partition(NamedTuple):
    name: str
    is_default: bool
    # It is up, and needs neither root nor a reservation.
    is_open: bool
    nodes: int
    # All that its nodes have, as far as the site accounts for it.
    tres: str
    # None is no limit.
    default_seconds: int | None
    most_seconds: int | None
    most_nodes: int | None
    # Those that it has at present, if any.
    total_nodes: int | None
    # By `Accounts` and `Qos`.
    allowed: Mapping[str, list[str]]
    denied: Mapping[str, list[str]]


def node_records(shell: Shell, cluster: str) -> list[dict[str, str]] | None:
    """Those that are in a partition, or None if the site does not tell."""
    if (listing := show(shell, cluster, "nodes", "--all", "--details", "--oneliner")) is None:
        return None
    return [record for record in records(listing, _NODE_FIELDS) if record["Partitions"]]


def node(record: Mapping[str, str], settings: SlurmSettings) -> Node:
    has, used, megabytes = record["Gres"], record["GresUsed"], int(record["RealMemory"])
    return Node(
        name=record["NodeName"],
        cards=gres.cards(has, used, settings.gres, "gpu") + gres.cards(has, used, settings.mic_gres, "mic"),
        cpus=int(record["CPUTot"]),
        # A site that does not schedule memory leaves it at 1.
        memory_bytes=megabytes << 20 if megabytes > 1 else None,
        queues=items(record["Partitions"]),
        down=_why_down(record),
    )


def _why_down(record: Mapping[str, str]) -> str | None:
    states = record["State"].lower().replace("*", "+not_responding").split("+")
    if not (bad := [state for state in states if state in _OUT_OF_SERVICE]):
        return None
    state = "drained" if "drain" in bad else bad[0].replace("_", " ")
    return f"its node is {state}: {reason_of(record['line']) or 'no reason is given'}"


def reason_of(line: str) -> str:
    """Why a node was taken out of service, without who did it and when."""
    reason = re.search(r" Reason=(.*?)(?: \[\S+@\S+\]|$)", line, re.M)
    return reason[1] if reason else ""


def partitions(shell: Shell, cluster: str, hidden: bool = True) -> dict[str, Partition] | None:
    """None if the site does not tell. Slurm also hides those that the user's groups may not use."""
    if (listing := show(shell, cluster, "partitions", "--oneliner", *["--all"] * hidden)) is None:
        return None
    return {one["PartitionName"]: _partition(one) for one in records(listing, _PARTITION_FIELDS)}


def reserved(shell: Shell, cluster: str, names: Collection[str]) -> list[str] | None:
    """The partitions that these reservations name, or None if the site does not tell of them."""
    listing = show(shell, cluster, "reservations", "--oneliner") or ""
    found = [
        one
        for one in records(listing, ("ReservationName", "PartitionName"))
        if one["ReservationName"] in names
    ]
    return [one["PartitionName"] for one in found if one["PartitionName"]] if found else None


def _partition(record: Mapping[str, str]) -> Partition:
    most = _seconds(record["MaxTime"])
    return Partition(
        name=record["PartitionName"],
        is_default=record["Default"] == "YES",
        is_open=record["State"] == "UP" and "YES" not in (record["RootOnly"], record["ReqResv"]),
        nodes=int(record["TotalNodes"]),
        tres=record["TRES"],
        # A job that names no time gets the most, unless the partition has a default.
        default_seconds=most if record["DefaultTime"] == "NONE" else _seconds(record["DefaultTime"]),
        most_seconds=most,
        most_nodes=int(record["MaxNodes"]) if record["MaxNodes"].isdecimal() else None,
        total_nodes=int(record["TotalNodes"] or 0) or None,
        allowed={what: items(record[f"Allow{what}"] or "ALL") for what in ("Accounts", "Qos")},
        denied={what: items(record[f"Deny{what}"]) for what in ("Accounts", "Qos")},
    )


def _seconds(limit: str) -> int | None:
    if not (clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)):
        return None
    return sum(int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))


def clusters_in(environ: Mapping[str, str]) -> str:
    """Where `sbatch` sends a job that names no cluster."""
    return environ.get("SLURM_CLUSTERS") or environ.get("SBATCH_CLUSTERS", "")


def inventory(shell: Shell, settings: SlurmSettings) -> list[Node] | None:
    nodes: list[Node] = []
    for cluster in clusters_in(shell.environ).split(","):
        if (listed := node_records(shell, cluster)) is None:
            return None
        own = [node(record, settings) for record in listed]
        # Slurm 22.05 hides the cloud nodes that are powered down, and those may be all that have GPUs.
        if not any(one.cards for one in own) and any(
            gres.counts(one.tres, settings.gres) for one in (partitions(shell, cluster) or {}).values()
        ):
            return None
        nodes += own
    return nodes


def traits(shell: Shell) -> Traits:
    cluster = clusters_in(shell.environ).split(",")[0]
    settings = config(shell, cluster)
    found: Traits = {
        "queues": {
            name: {"default_seconds": one.default_seconds, "most_seconds": one.most_seconds}
            for name, one in (partitions(shell, cluster) or {}).items()
        },
        "nodes": {
            one["NodeName"]: {"sockets": int(one["Sockets"])} for one in node_records(shell, cluster) or ()
        },
        "limits_cpu_time": False,
        "scales_time": False,
    }
    if "SLURM_VERSION" in settings:
        found["version"] = settings["SLURM_VERSION"]
    if "VSizeFactor" in settings:
        found["limits_virtual_memory"] = settings["VSizeFactor"] != "0"
    return found
