"""What a cluster tells a user about itself. It may tell all, a part, or nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from math import inf
from typing import NamedTuple

from gpuce.shepherd.timelimit import seconds_in
from gpuce.targets.batch import Card, CommandFailed, Node, Shell
from gpuce.targets.batch.inventory import with_site_memory
from gpuce.targets.slurm import gres, nodes
from gpuce.targets.slurm.commands import config, items, on, plain
from gpuce.targets.slurm.nodes import Partition
from gpuce.targets.slurm.settings import SlurmSettings

_ALIKE = "CPUTot", "RealMemory", "AvailableFeatures", "Gres", "Partitions"
_MOST_CARDS_ON_A_NODE = 64


class NodeKind(NamedTuple):
    """Nodes that are alike."""

    node: Node
    size: int
    # None is unknown.
    features: frozenset[str] | None = None
    gres: str = ""


class SlurmSite(NamedTuple):
    cluster: str = ""
    config: dict[str, str] = {}  # noqa: RUF012
    # None is unknown.
    partitions: dict[str, Partition] | None = None
    kinds: tuple[NodeKind, ...] = ()
    # The partitions whose nodes are all known.
    known: frozenset[str] = frozenset()

    @property
    def default(self) -> list[str]:
        return [name for name, one in (self.partitions or {}).items() if one.is_default]

    @property
    def may_rewrite_jobs(self) -> bool:
        """A plug-in can send a job to another partition, or change what it asks for."""
        return not self.config or any(
            self.config.get(name) for name in ("JobSubmitPlugins", "CliFilterPlugins")
        )

    @property
    def max_array(self) -> int | None:
        limits = re.findall(r"\bmax_array_tasks=(\d+)", self.config.get("SchedulerParameters", ""), re.I)
        # Tasks are numbered from 1, and their numbers must stay below MaxArraySize.
        limits += [int(size) - 1] if (size := self.config.get("MaxArraySize", "")).isdecimal() else []
        return max(min(map(int, limits)), 1) if limits else None

    def knows(self, partitions: Collection[str]) -> bool:
        """Whether it has told of all their nodes. One that does not exist has none."""
        listed = self.partitions
        return listed is not None and all(name in self.known or name not in listed for name in partitions)

    def lacks(self, resource: str) -> bool:
        """Whether certainly no node has this generic resource."""
        if "GresTypes" in self.config and resource not in items(self.config["GresTypes"]):
            return True
        return self.knows(self.partitions or ()) and not any(
            gres.entries(one.gres, resource) for one in self.kinds
        )


def read(shell: Shell, cluster: str, settings: SlurmSettings) -> SlurmSite:
    """Raises CommandFailed if it cannot be reached."""
    if "," in cluster or cluster == "all":
        # Slurm picks one of them. This only checks that they exist.
        plain(shell)("squeue", *on(cluster), "--noheader", f"--user={shell.user.uid}")
        return SlurmSite(cluster)
    partitions = nodes.partitions(shell, cluster)
    alike: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for record in nodes.node_records(shell, cluster) or ():
        alike.setdefault(tuple(record[name] for name in _ALIKE), []).append(record)
    kinds = [
        NodeKind(
            nodes.node(first, settings),
            1 + len(rest),
            frozenset(items(first["AvailableFeatures"])),
            first["Gres"],
        )
        for first, *rest in alike.values()
    ]
    seen: Counter[str] = Counter()
    for kind in kinds:
        seen.update(dict.fromkeys(kind.node.queues or (), kind.size))
    unseen = {name: one.nodes - seen[name] for name, one in (partitions or {}).items()}
    kinds += [
        _at_best(one, unseen[name], settings) for name, one in (partitions or {}).items() if unseen[name] > 0
    ]
    return SlurmSite(
        cluster,
        config(shell, cluster),
        partitions,
        tuple(kind._replace(node=with_site_memory([kind.node], settings)[0]) for kind in kinds),
        frozenset(name for name, count in unseen.items() if count <= 0),
    )


def _at_best(partition: Partition, size: int, settings: SlurmSettings) -> NodeKind:
    """The most that its private or powered-down nodes may have. Its totals at least name the types."""
    typed = gres.counts(partition.tres, settings.gres)
    typed[""] -= sum(count for model, count in typed.items() if model)
    cards = [
        Card(model=model or None, memory_bytes=gres.memory_in(model))
        for model, count in typed.items()
        for _ in range(min(count, _MOST_CARDS_ON_A_NODE))
    ]
    return NodeKind(Node(name=partition.name, cards=cards, queues=[partition.name]), size)


def usual_account_and_qos(shell: Shell, site: SlurmSite, account: str | None) -> tuple[str, str]:
    """What a job of this user's gets unless it names others. The account is empty if it is unknown."""
    user = f"name={shell.user.name}"
    for cluster, default, own, qos, permitted in _sacctmgr(
        shell, "user", user, "withassoc", "format=Cluster,DefaultAccount,Account,DefaultQOS,QOS"
    ):
        if cluster == site.config.get("ClusterName") and own == (account or default).lower():
            return own, qos or (permitted if len(items(permitted)) == 1 else "normal")
    return account or "", "normal"


def a_qos_lifts_limits(shell: Shell) -> bool:
    return any(
        re.search("Partition(TimeLimit|MaxNodes)", flags)
        for (flags,) in _sacctmgr(shell, "qos", "format=Flags")
    )


def longest_of_qos(shell: Shell, name: str) -> float:
    limits = dict(_sacctmgr(shell, "qos", "format=Name,MaxWall"))
    return seconds_in(limits.get(name, "")) or inf


def _sacctmgr(shell: Shell, *what: str) -> list[list[str]]:
    """Many sites keep no accounting that users may read."""
    with suppress(CommandFailed):
        listing = plain(shell)("sacctmgr", "--noheader", "--parsable2", "show", *what)
        rows = [line.split("|") for line in listing.splitlines()]
        return [row for row in rows if len(row) == what[-1].count(",") + 1]
    return []
