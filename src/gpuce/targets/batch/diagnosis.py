"""What `doctor` finds of a cluster."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from contextlib import suppress

from gpuce.model.errors import GpuceError
from gpuce.system import export
from gpuce.targets.batch.cluster import Cluster
from gpuce.targets.batch.inventory import node_findings
from gpuce.targets.target import (
    Finding,
)


async def diagnose(cluster: Cluster, environ: Mapping[str, str]) -> list[Finding]:
    scheduler = cluster.scheduler
    with suppress(GpuceError):
        scheduler, _ = await cluster.call(cluster.session, environ)
    path = cluster.site.trusted(environ).get("PATH")
    if missing := [name for name in scheduler.programs if not shutil.which(name, path=path)]:
        complaint = (
            "are not on your PATH; use a host that has them, or load their module"
            if len(missing) > 1
            else "is not on your PATH; use a host that has it, or load its module"
        )
        return [Finding(cluster.name, "fault", f"{', '.join(missing)} {complaint}")]
    try:
        nodes = await cluster.nodes(environ)
        await cluster.call(cluster.require_witness, {})
    except GpuceError as error:
        return [Finding(cluster.name, "fault", str(error))]
    through = f", through {', '.join(scheduler.programs)}" if scheduler.programs else ""
    findings = [Finding(cluster.name, "ok", f"it answers{through}")]
    if nodes is None:
        findings.append(Finding("nodes", "warning", "you may not list them, so requests cannot be checked"))
    elif not scheduler.counts_gpus:
        findings.append(
            Finding("nodes", "ok", f"{len(nodes):,}, each given whole with whatever cards it has")
        )
    else:
        remedy = f"under [targets.{cluster.name}], {scheduler.without_gpus}"
        findings += node_findings(nodes, remedy)
    return findings + (await _folder_findings(cluster) if scheduler.shared_folder else [])


async def _folder_findings(cluster: Cluster) -> list[Finding]:
    home = cluster.site.home
    if home.system and (shared := cluster.site.settings.system.shared_folder):
        try:
            await cluster.call(export.check, shared)
        except GpuceError as error:
            return [Finding("shared folder", "fault", str(error))]
        return [Finding("shared folder", "ok", f"jobs' files go to {shared}, which nodes must see")]
    if home.base.startswith(("/tmp/", "/var/tmp/", "/run/", "/var/lib/")):
        remedy = "set shared_folder under [system]" if home.system else "set GPUCE_HOME"
        detail = f"nodes must see {home.base}; if they do not, {remedy} to a shared folder"
        return [Finding("state folder", "warning", detail)]
    return []
