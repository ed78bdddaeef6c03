"""What a shepherd tells `gpuce doctor --probe` of its node, in a line of the job's output."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING, TypedDict

from gpuce.model.attempt import Order
from gpuce.model.device import DeviceJson

if TYPE_CHECKING:
    from gpuce.shepherd.attempt import Attempt

# A job that names this variable is a probe. Its value is a file that the submitter has put in the job's
# folder, since a node may have another folder of the same name. It is empty if there is none.
VARIABLE = "GPUCE_PROBE"
PREFIX = "gpuce-probe: "
# For how long a probe waits for its devices to be idle.
DEVICE_WAIT = 10


class NodeReport(TypedDict):
    # Its scheduler's name for it, if that is known, or else the host's.
    node: str
    python: str
    python_version: str
    # The job's folder, why that is not there, and why it cannot be written.
    folder: str
    unseen: str | None
    unwritable: str | None
    # The faults of drivers that are installed.
    driver_faults: list[str]
    # All that the drivers show to the job, and how many of its GPUs the job may use.
    devices: list[DeviceJson]
    allowed: int


def is_probe(attempt: Attempt) -> bool:
    return VARIABLE in attempt.context.get("named", {})


def report(attempt: Attempt) -> None:
    """It is made whether or not the program could be started."""
    machine = attempt.shepherd.machine(attempt.order)
    try:
        devices = machine.devices or machine.discover()
    finally:
        machine.close()
    unseen = _why_unseen(attempt.cwd, attempt.context["named"][VARIABLE])
    found: NodeReport = {
        "node": os.environ.get(_node_variable(attempt.order) or "", attempt.shepherd.node),
        "python": sys.executable,
        "python_version": sys.version.split()[0],
        "folder": attempt.cwd,
        "unseen": unseen,
        "unwritable": unseen or _why_unwritable(attempt.cwd, attempt.order["token"]),
        "driver_faults": [str(error) for error in machine.missing.values() if error.installed],
        "devices": [device.to_json() for device in devices],
        "allowed": sum(device.kind == "gpu" for device in attempt.allowed_devices()),
    }
    output = 1 if attempt.streams[1] is None else attempt.streams[1]
    with open(output, "w", closefd=False) as file:
        file.write(f"\n{PREFIX}{json.dumps(found)}\n")


def _node_variable(order: Order) -> str | None:
    return order["allocation"]["assignment"].get("node_variable") if "allocation" in order else None


def _why_unseen(folder: str, marker: str) -> str | None:
    try:
        # An NFS client trusts what it knows of a folder, unless that is opened.
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return error.strerror
    return None if os.path.lexists(os.path.join(folder, marker)) else "it has another folder of that name"


def _why_unwritable(folder: str, token: str) -> str | None:
    path = f"{folder}/.gpuce-probe.{token}"
    try:
        file = open(path, "x")  # noqa: SIM115
        try:
            with file:
                file.write("probe\n")
        finally:
            os.unlink(path)
    except OSError as error:
        return error.strerror
    return None
