"""The site as it stands now, in the 2018 model of GLUE 2.1. None is unknown."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import quote

from gpuce import __version__
from gpuce.api import calls
from gpuce.api.types import DeviceView, JobCount, TargetView
from gpuce.connections.base import Connection
from gpuce.model.device import ALLOCATED, BUSY, FREE
from gpuce.model.errors import GpuceError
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
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "xeonphi": "Intel"}


def describe(
    connection: Connection, site: SiteSettings, environ: Mapping[str, str], targets: Sequence[str] = ()
) -> Description:
    """`site` has a name. Without `targets`, it is all that the settings name."""
    found = connection.call(calls.TARGETS, {"names": list(targets)})
    builder = _Builder(site, [job for target in found for job in target["jobs"]])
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
    def __init__(self, site: SiteSettings, jobs: list[JobCount]) -> None:
        self.description: Description = {name: [] for name in CLASSES}
        self._site = site
        self._vos = list(dict.fromkeys(filter(None, map(str.strip, site.vos)))) or [site.fallback_vo]
        self._now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}Z"
        self._service = self._add(
            "ComputingService",
            [],
            Name=f"gpuce on {site.public_host}",
            Type="gpuce",
            Capability=[_CAPABILITY],
            QualityLevel=site.quality_level,
            AdminDomainID=site.name,
            **_job_counts(jobs),
        )

    def add_target(self, target: TargetView, devices: list[DeviceView], trouble: str | None) -> None:
        """With `trouble` its devices are unknown, so no count of them is given."""
        name, site = target["name"], self._site
        serving = "closed" if trouble else "production" if target["drained"] is None else "draining"
        common = {"ComputingServiceID": self._service, "OtherInfo": ["Reachable=false"] if trouble else []}
        endpoint = self._add(
            "ComputingEndpoint",
            [name],
            Name=name,
            URL=(site.endpoint_url or "").strip() or f"gpuce://{quote(site.public_host)}",
            Capability=[_CAPABILITY],
            InterfaceName="gpuce",
            ImplementationName="gpuce",
            ImplementationVersion=__version__,
            QualityLevel=site.quality_level,
            HealthState="critical" if trouble else "ok",
            HealthStateInfo=trouble,
            ServingState=serving,
            **_job_counts(target["jobs"]),
            **common,
        )
        self._add("AccessPolicy", [name], ComputingEndpointID=endpoint, **_policy(self._vos))
        manager = self._add("ComputingManager", [name], Name=name, ProductName=target["kind"], **common)
        for kind, ones in _by_type(devices, trouble).items():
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
            within = [device for device in devices if _reaches(queue, device)]
            # Which of several queues is the default, only the batch system knows.
            jobs = [job for job in target["jobs"] if len(queues) < 2 or job["queue"] == queue]
            for vo in self._vos:
                path = [name, queue or "", vo]
                share = self._add(
                    "ComputingShare",
                    path,
                    Name=f"{name}/{queue}" if queue else name,
                    MappingQueue=queue,
                    ServingState=serving,
                    ComputingEndpointID=endpoint,
                    ExecutionEnvironmentID=[
                        one for one, device in environments.items() if _reaches(queue, device)
                    ],
                    **_job_counts([job for job in jobs if (job["vo"] or site.fallback_vo) == vo]),
                    **common,
                )
                self._add("MappingPolicy", path, ComputingShareID=share, **_policy([vo]))
                for kind, ones in _by_type(within, trouble).items():
                    self._add(
                        "ComputingShareAccelerator",
                        [*path, kind],
                        ComputingShareID=share,
                        Type=kind,
                        FreeSlots=_count(ones, FREE) if serving == "production" else 0,
                        UsedSlots=_count(ones, ALLOCATED, BUSY),
                        MaxSlotsPerJob=max(map(_cards, _grouped(ones, "node").values()), default=0),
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
                TotalInstances=len(nodes),
                UsedInstances=sum(bool(_count(node, ALLOCATED, BUSY)) for node in nodes),
                UnavailableInstances=sum(not _count(node, FREE, ALLOCATED, BUSY) for node in nodes),
                LogicalCPUs=first["node_cpus"],
                MainMemorySize=_megabytes(first["node_memory_bytes"]) or _UNKNOWN,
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
                    Memory=_megabytes(memory),
                )
            yield environment, first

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


def _by_type(devices: list[DeviceView], trouble: str | None) -> dict[str, list[DeviceView]]:
    """A target that is known to have no device says so, with a count of 0 GPUs."""
    by_type = {kind.upper(): ones for kind, ones in _grouped(devices, "kind").items()}
    return by_type if by_type or trouble else {"GPU": []}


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


def _megabytes(size: int | None) -> int | None:
    return size and size >> 20


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
