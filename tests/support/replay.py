"""Runs a command on the machine of a `gpuce doctor --record` file, by the stand-in and a sysfs tree.

python -m tests.support.replay machine.json gpuce gpus
"""

import errno
import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from tests.support.standin import Standin

# The calls whose answer is one number, and the stand-in's key for it.
_PLAIN = {
    "GetComputeMode": "mode",
    "GetTotalEnergyConsumption": "energy_mj",
    "GetPowerUsage": "power_mw",
    "GetCurrentClocksThrottleReasons": "throttle",
    "GetPersistenceMode": "persistence",
    "GetRetiredPagesPendingStatus": "retire_pending",
    "GetGpuInstanceId": "gi",
    "GetComputeInstanceId": "ci",
    "GetTemperature 0": "temp",
    "GetTemperatureThreshold 1": "temp_slowdown",
    "GetTemperatureThreshold 3": "temp_max",
    "GetTotalEccErrors 1 0": "ecc_uncorrected",
}
_KINDS = {"Compute": "C", "Graphics": "G", "MPSCompute": "M"}
_NOT_SUPPORTED, _NOT_LOADED, _HANG = 3, 9, -1
# Recorded pids would name unrelated processes here.
_UNSEEN = 1 << 30


def replay(recording, folder):
    """Builds the machine in a folder, and returns the variables that show it to gpuce."""
    _write_tree(recording["sysfs"], folder / "sys")
    environ = {"GPUCE_SYSFS": str(folder / "sys"), "GPUCE_CLAIM_SCOPE": uuid.uuid4().hex[:8]}
    if (nvidia := recording["vendors"].get("nvidia")) is None:
        return environ
    standin = Standin(None, folder, 0)
    lacks = nvidia.get("lacks", [])
    standin.use_driver(340 if any(name.endswith("_v2") for name in lacks) else 470 if lacks else 580)
    if "unanswered" in nvidia:
        standin.system["fail"] = f"Init:{_NOT_LOADED}"
    standin.system["start_ms"] = round(1000 * nvidia.get("start_seconds", 0))
    for card in nvidia.get("cards", ()):
        name = f"GPU-{uuid.uuid4()}"
        keys = {"fail": f"GetUtilizationRates:{_HANG}"} if "unanswered" in card else _keys(card["calls"])
        standin.gpus.append({"uuid": name, **keys})
        if not card.get("slices"):
            _add_processes(standin, name, card.get("calls", {}))
        for calls in card.get("slices", ()):
            part = f"MIG-{uuid.uuid4()}"
            standin.add("mig", parent=name, uuid=part, **_keys(calls))
            _add_processes(standin, part, calls)
    if nvidia.get("wsl"):
        standin.use_wsl()
    standin.save()
    return {**standin.environ, **environ}


def _keys(calls):
    answers = {call: outcome.get("answer") for call, outcome in calls.items()}
    errors = {call.split()[0]: outcome.get("error") for call, outcome in calls.items()}
    failing = [f"{call}:{code}" for call, code in errors.items() if code not in (None, _NOT_SUPPORTED)]
    keys = {key: answers.get(call) for call, key in _PLAIN.items()}
    if memory := answers.get("GetMemoryInfo_v2") or answers.get("GetMemoryInfo"):
        reserved = memory.get("reserved", 0)
        sizes = {
            "total": memory["total"],
            "reserved": reserved,
            "used": memory["total"] - memory["free"] - reserved,
        }
        keys.update({f"mem_{part}": size >> 20 for part, size in sizes.items()})
    return {
        **keys,
        "name": answers.get("GetName")
        or os.fsdecode(bytes.fromhex(calls.get("GetName", {}).get("bytes", ""))),
        "minor": "none" if answers.get("GetMinorNumber") is None else answers["GetMinorNumber"],
        "mig": (answers.get("GetMigMode") or [None])[0],
        "util": (answers.get("GetUtilizationRates") or {}).get("gpu"),
        "ecc": int(keys["ecc_uncorrected"] is not None),
        "remapped": ",".join(map(str, answers.get("GetRemappedRows") or ())) or None,
        "fail": ",".join(failing) or None,
    }


def _add_processes(standin, device, calls):
    for kind, letter in _KINDS.items():
        for pid, memory in (calls.get(f"Get{kind}RunningProcesses", {}).get("answer") or {}).items():
            standin.add("proc", on=device, pid=_UNSEEN + int(pid), mem=memory and memory >> 20, type=letter)


def _write_tree(files, root):
    root.mkdir()
    for name, content in files.items():
        path = root / name
        if not path.resolve().is_relative_to(root.resolve()):
            raise ValueError(f"{name} is not in sysfs")
        if isinstance(content, str):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        elif content in (None, errno.EIO, errno.ENODEV, errno.EISDIR):
            path.mkdir(parents=True, exist_ok=True)  # Reading a folder fails too.


def main(file, *command):
    with tempfile.TemporaryDirectory() as folder:
        machine = replay(json.loads(Path(file).read_text()), Path(folder))
        environ = {**os.environ, **machine, "GPUCE_HOME": f"{folder}/home"}
        try:
            return subprocess.run(command, env=environ).returncode
        finally:
            subprocess.run(
                [sys.executable, "-m", "gpuce", "daemon", "stop"], env=environ, capture_output=True
            )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
