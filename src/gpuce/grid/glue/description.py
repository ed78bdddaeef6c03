"""The site as it stands now, in the 2018 model of GLUE 2.1. None is unknown."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import quote

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.publishing import SiteOffer
from gpuce.api.types import DeviceView, JobCount, TargetView
from gpuce.connections.base import Connection
from gpuce.grid.glue.shares import megabytes, share_limits, waiting_times
from gpuce.model.device import ALLOCATED, BUSY, FREE
from gpuce.model.errors import GpuceError
from gpuce.model.traits import NodeTraits, Traits
from gpuce.settings.site import SiteSettings

Entity = dict[str, Any]
# The entities of each class. One names another as, for example, `ComputingShareID`.
Description = dict[str, list[Entity]]

CLASSES = (
    *("ComputingService", "ComputingEndpoint", "AccessPolicy"),
    *("ComputingManager", "ComputingManagerAccelerator"),
    *("ComputingShare", "ComputingShareAccelerator", "MappingPolicy"),
    *("ExecutionEnvironment", "AcceleratorEnvironment"),
)
_CAPABILITY = "executionmanagement.jobexecution"
_VALID_SECONDS = 600
# GLUE's placeholder, for a 64-bit number that is required and not known.
_UNKNOWN = 10**18 - 1
# OpenLDAP limits the length of an entry's name.
_LONGEST_ID = 200
_PLATFORMS = {"x86_64": "amd64", "i686": "i386", "ppc64le": "powerpc", "aarch64": "arm64"}
# GLUE's names for systems, where those are not their ids with a capital.
_SYSTEMS = {
    "centos": "CentOS",
    "rhel": "RedhatEnterpriseAS",
    "fedora": "Fedoracore",
    "almalinux": "AlmaLinux",
    **dict.fromkeys(["sles", "opensuse-leap"], "SUSE LINUX"),
}
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "xeonphi": "Intel"}


def describe(
    connection: Connection, site: SiteSettings, environ: Mapping[str, str], targets: Sequence[str] = ()
) -> Description:
    """`site` has a name. Without `targets`, it is those that remote users get."""
    offer = connection.call(calls.OFFER, {"names": list(targets)})
    found = connection.call(calls.TARGETS, {"names": [target["name"] for target in offer["targets"]]})
    builder = _Builder(site, offer, [job for target in found for job in target["jobs"]])
    for target in found:
        try:
            devices = connection.call(
                calls.GPUS, {"target": target["name"], "environ": dict(environ), "required": False}
            )
        except GpuceError as error:
            builder.add_target(target, [], str(error))
        else:
            builder.add_target(target, devices, None)
    return builder.description


class _Builder:
    def __init__(self, site: SiteSettings, offer: SiteOffer, jobs: list[JobCount]) -> None:
        self.description: Description = {name: [] for name in CLASSES}
        self._site = site
        self._url, self._vos = offer["url"], offer["vos"]
        self._offers = {target["name"]: target for target in offer["targets"]}
        self._now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}Z"
        self._service = self._add(
            "ComputingService",
            [],
            Name=f"gpuce on {site.public_host}",
            # GLUE's list of types has no entry for gpuce, whose name is on each endpoint.
            Type="other",
            Capability=[_CAPABILITY],
            QualityLevel=site.quality_level,
            AdminDomainID=site.name,
            **_job_counts(jobs),
        )

    def add_target(self, target: TargetView, devices: list[DeviceView], trouble: str | None) -> None:
        """With `trouble` its devices are unknown, so no count of them is given."""
        name, site = target["name"], self._site
        traits = self._offers[name]["traits"]
        serving = "closed" if trouble else "production" if target["drained"] is None else "draining"
        common = {"ComputingServiceID": self._service, "OtherInfo": ["Reachable=false"] if trouble else []}
        endpoint = self._add(
            "ComputingEndpoint",
            [name],
            Name=name,
            URL=self._url or f"gpuce://{quote(site.public_host)}",
            Capability=[_CAPABILITY],
            InterfaceName="https" if self._url else "other",
            ImplementationName="gpuce",
            ImplementationVersion=__version__,
            QualityLevel=site.quality_level,
            HealthState="critical" if trouble else "ok",
            HealthStateInfo=trouble,
            ServingState=serving,
            **_job_counts(target["jobs"]),
            **common,
        )
        if self._vos:
            self._add("AccessPolicy", [name], ComputingEndpointID=endpoint, **_policy(self._vos))
        nodes = _grouped(devices, "node")
        manager = self._add(
            "ComputingManager",
            [name],
            Name=name,
            ProductName=target["kind"],
            ProductVersion=traits.get("version"),
            TotalPhysicalCPUs=_total(_node_traits(traits, node).get("sockets") for node in nodes),
            TotalLogicalCPUs=_total(node[0]["node_cpus"] for node in nodes.values()),
            **common,
        )
        for kind, ones in _by_type(None if trouble else devices).items():
            self._add(
                "ComputingManagerAccelerator",
                [name, kind],
                ComputingManagerID=manager,
                Type=kind,
                TotalNumbers=_cards(ones),
                TotalSlots=_count(ones, FREE, ALLOCATED, BUSY),
                UsedSlots=_count(ones, ALLOCATED, BUSY),
            )
        environments = dict(self._add_environments(name, manager, devices))
        queues = sorted({queue for device in devices for queue in device["queues"] or ()})
        for queue in list[str | None](queues) or [None]:
            reached = [one for one, device in environments.items() if _reaches(queue, device)]
            self._add_shares(
                target,
                queue,
                # Which of several queues is the default, only the batch system knows.
                {queue} if len(queues) > 1 else None,
                None if trouble else [device for device in devices if _reaches(queue, device)],
                {"ServingState": serving, "ComputingEndpointID": endpoint, "ExecutionEnvironmentID": reached}
                | common,
            )

    def _add_shares(
        self,
        target: TargetView,
        queue: str | None,
        named: set[str | None] | None,
        devices: list[DeviceView] | None,
        attributes: Entity,
    ) -> None:
        """A queue's, one for each VO. Its jobs are those that `named` it, or all. `devices` may be unknown."""
        name, offer = target["name"], self._offers[target["name"]]
        jobs = [job for job in target["jobs"] if named is None or job["queue"] in named]
        waits = [one for one in offer["waits"] if named is None or one["queue"] in named]
        is_open = attributes["ServingState"] == "production"
        starts_at_once = (
            is_open and _count(devices or [], FREE) > 0 and all(job["state"] != "waiting" for job in jobs)
        )
        memory = max(filter(None, (device["node_memory_bytes"] for device in devices or ())), default=None)
        for limits in offer["shares"]:
            vo = limits["vo"]
            path = [name, queue or "", vo or self._site.fallback_vo]
            share = self._add(
                "ComputingShare",
                path,
                Name=f"{name}/{queue}" if queue else name,
                MappingQueue=queue,
                **_job_counts([job for job in jobs if vo in (None, job["vo"] or self._site.fallback_vo)]),
                **_slots(devices, is_open, limits["most_gpus"]),
                **share_limits(limits, offer["traits"], queue, memory),
                **waiting_times(waits, starts_at_once),
                **attributes,
            )
            if vo is not None:
                self._add("MappingPolicy", path, ComputingShareID=share, **_policy([vo]))
            for kind, ones in _by_type(devices).items():
                slots = _slots(ones, is_open, limits["most_gpus"] if kind == "GPU" else None)
                self._add(
                    "ComputingShareAccelerator", [*path, kind], ComputingShareID=share, Type=kind, **slots
                )

    def _add_environments(
        self, target: str, manager: str, devices: list[DeviceView]
    ) -> Iterator[tuple[str, DeviceView]]:
        """One for each set of nodes that are alike. Yields its id, and one of its devices."""
        alike: dict[str, list[list[DeviceView]]] = {}
        for node in _grouped(devices, "node").values():
            shape = sorted(map(str, map(_make, node))), _cards(node), sorted(node[0]["queues"] or ())
            # Named by its shape, so that it keeps its id while nodes come and go.
            alike.setdefault(_digest(shape, node[0]["node_cpus"], node[0]["node_memory_bytes"]), []).append(
                node
            )
        machine = os.uname().machine
        for digest, nodes in alike.items():
            first = nodes[0][0]
            environment = self._add(
                "ExecutionEnvironment",
                [target, digest],
                ComputingManagerID=manager,
                Platform=_PLATFORMS.get(machine, machine),
                OSFamily="linux",
                **self._node_facts(target, first["node"]),
                TotalInstances=len(nodes),
                UsedInstances=sum(bool(_count(node, ALLOCATED, BUSY)) for node in nodes),
                UnavailableInstances=sum(not _count(node, FREE, ALLOCATED, BUSY) for node in nodes),
                LogicalCPUs=first["node_cpus"],
                MainMemorySize=megabytes(first["node_memory_bytes"]) or _UNKNOWN,
                ConnectivityIn=self._site.connectivity_in,
                ConnectivityOut=self._site.connectivity_out,
            )
            for make, slots in Counter(map(_make, nodes[0])).items():
                kind, vendor, model, memory = make
                self._add(
                    "AcceleratorEnvironment",
                    [target, digest, _digest(make)],
                    ExecutionEnvironmentID=environment,
                    Type=kind.upper(),
                    Numbers=_cards([device for device in nodes[0] if _make(device) == make]),
                    # The 2018 model has no place for a card that is split into several devices.
                    OtherInfo=[f"LogicalAccelerators={slots}"],
                    Vendor=vendor and _VENDORS.get(vendor, vendor),
                    Model=model,
                    Memory=megabytes(memory),
                )
            yield environment, first

    def _node_facts(self, target: str, name: str) -> Entity:
        traits = self._offers[target]["traits"]
        node = _node_traits(traits, name)
        system, _, version = (self._site.node_os or "").partition(" ")
        if "os_id" in node:
            system, version = node["os_id"], node.get("os_version", "")
        factor = 1 if traits.get("scales_time") is False else None
        return {
            "OSName": _SYSTEMS.get(system.lower(), system.capitalize()) or None,
            "OSVersion": version or None,
            "PhysicalCPUs": node.get("sockets"),
            "VirtualMemorySize": megabytes(node.get("virtual_memory_bytes")),
            "CPUTimeScalingFactor": factor,
            "WallTimeScalingFactor": factor,
        }

    def _add(self, of_class: str, path: list[str], /, **attributes: Any) -> str:
        parts = (quote(part, safe="", errors="backslashreplace") for part in (self._site.public_host, *path))
        name = ":".join(["urn:ogf", of_class, *parts])
        name = name if len(name) <= _LONGEST_ID else f"urn:ogf:{of_class}:{_digest(name)}"
        self.description[of_class].append(
            {"ID": name, "CreationTime": self._now, "Validity": _VALID_SECONDS, **attributes}
        )
        return name


def _policy(vos: list[str]) -> Entity:
    return {"Scheme": "org.glite.standard", "Rule": [f"VO:{vo}" for vo in vos], "UserDomainID": vos}


def _job_counts(jobs: list[JobCount]) -> Entity:
    def count(*states: str) -> int:
        return sum(job["count"] for job in jobs if job["state"] in states)

    return {
        "TotalJobs": sum(job["count"] for job in jobs),
        "RunningJobs": count("running"),
        "WaitingJobs": count("waiting", "held"),
        "SuspendedJobs": count("suspended"),
    }


def _slots(devices: list[DeviceView] | None, is_open: bool, limit: int | None) -> Entity:
    if devices is None:
        return dict.fromkeys(["FreeSlots", "UsedSlots", "MaxSlotsPerJob"])
    largest = max(map(_cards, _grouped(devices, "node").values()), default=0)
    return {
        "FreeSlots": _count(devices, FREE) if is_open else 0,
        "UsedSlots": _count(devices, ALLOCATED, BUSY),
        "MaxSlotsPerJob": largest if limit is None else min(largest, limit),
    }


def _node_traits(traits: Traits, node: str) -> NodeTraits:
    return traits.get("nodes", {}).get(node, {})


def _total(counts: Iterable[int | None]) -> int | None:
    """Unknown unless each is known."""
    every = list(counts)
    return sum(filter(None, every)) if every and None not in every else None


def _by_type(devices: list[DeviceView] | None) -> dict[str, list[DeviceView]]:
    """A target that is known to have no device says so, with a count of 0 GPUs."""
    if devices is None:
        return {}
    return {kind.upper(): ones for kind, ones in _grouped(devices, "kind").items()} or {"GPU": []}


def _grouped(devices: list[DeviceView], key: Literal["kind", "node"]) -> dict[str, list[DeviceView]]:
    groups: dict[str, list[DeviceView]] = {}
    for device in devices:
        groups.setdefault(device[key], []).append(device)
    return groups


def _reaches(queue: str | None, device: DeviceView) -> bool:
    return queue is None or device["queues"] is None or queue in device["queues"]


def _make(device: DeviceView) -> tuple[str, str | None, str | None, int | None]:
    return device["kind"], device["vendor"], device["model"], device["memory_bytes"]


def _count(devices: list[DeviceView], *states: str) -> int:
    return sum(device["state"] in states for device in devices)


def _cards(devices: list[DeviceView]) -> int:
    """The partitions of a card have its index."""
    return len({(device["node"], device["kind"], device["vendor"], device["index"]) for device in devices})


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
