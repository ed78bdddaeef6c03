"""What `gpuce doctor` says of this machine's devices."""

from __future__ import annotations

from collections.abc import Sequence

from gpuce.devices import offering
from gpuce.devices.machine import Machine
from gpuce.model.device import BUSY, UNHEALTHY, Device, Reading, Verdict
from gpuce.targets.target import Finding


def of_drivers(machine: Machine) -> list[Finding]:
    findings = [
        Finding(name, "fault", str(error)) for name, error in machine.missing.items() if error.installed
    ]
    if machine.devices:
        findings += [Finding("not offered", "ok", note) for note in machine.passed_over]
    return findings


def of_devices(looks: Sequence[tuple[Device, Verdict, Reading]]) -> list[Finding]:
    findings = []
    for device, verdict, reading in looks:
        if verdict.state in (UNHEALTHY, BUSY):
            status = "fault" if verdict.state == UNHEALTHY else "warning"
            findings.append(Finding(device.label, status, f"{verdict.state}: {verdict.reason}"))
        if held_back := offering.how_to_get(device):
            findings.append(Finding(device.label, "ok", f"{device.model} is {held_back}"))
        warnings = [
            reading.warning,
            *(f"{failure}, so that reading is unknown" for failure in reading.failed),
        ]
        findings += [Finding(device.label, "warning", warning) for warning in warnings if warning]
    if all(device.on_request or verdict.lasting for device, verdict, _ in looks):
        findings.append(
            Finding("devices", "fault", "no card can be given to a plain job until the above is mended")
        )
    return findings
