"""NVML's part of a recording: each call's answer or error, and how long it took."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from typing import Any

from gpuce.devices.nvml import Nvml

_UNCORRECTED_SINCE_RESET = 1, 0
_CALLS: list[tuple[Any, ...]] = [
    *[(call,) for call in ("GetName", "GetMinorNumber", "GetMigMode", "GetComputeMode", "GetMemoryInfo")],
    *[(call,) for call in ("GetUtilizationRates", "GetTotalEnergyConsumption", "GetPowerUsage")],
    *[(call,) for call in ("GetCurrentClocksThrottleReasons", "GetPersistenceMode", "GetRemappedRows")],
    *[(call,) for call in ("GetRetiredPagesPendingStatus", "GetGpuInstanceId", "GetComputeInstanceId")],
    ("GetTemperature", 0),
    ("GetTemperatureThreshold", 1),
    ("GetTemperatureThreshold", 3),
    ("GetTotalEccErrors", *_UNCORRECTED_SINCE_RESET),
]
# These tell the generations of drivers apart.
_SYMBOLS = (
    "nvmlInitWithFlags",
    "nvmlDeviceGetComputeRunningProcesses_v2",
    "nvmlDeviceGetComputeRunningProcesses_v3",
)


def of_driver(nvml: Nvml) -> dict[str, Any]:
    return {
        "count": nvml.count(),
        "start_seconds": round(nvml.start_seconds, 3),
        "driver": _outcome(nvml, nvml.binding.nvmlSystemGetDriverVersion),
        "lacks": [name for name in _SYMBOLS if not nvml.has(name)],
    }


def of_card(nvml: Nvml, index: int) -> dict[str, Any]:
    binding = nvml.binding
    opened = _outcome(nvml, lambda: bool(binding.nvmlDeviceGetHandleByIndex(index)))
    if "error" in opened:
        return {"calls": {"GetHandleByIndex": opened}}
    handle = binding.nvmlDeviceGetHandleByIndex(index)
    calls = {"GetHandleByIndex": opened, **_answers(nvml, handle)}
    split = calls["GetMigMode"].get("answer", [0])[0]
    return {
        "calls": calls,
        "slices": [_answers(nvml, part) for part in nvml.slices(handle).values()] if split else [],
    }


def _answers(nvml: Nvml, handle: Any) -> dict[str, Any]:
    binding = nvml.binding
    answers = {
        " ".join([call, *map(str, arguments)]): _outcome(
            nvml, getattr(binding, "nvmlDevice" + call), handle, *arguments
        )
        for call, *arguments in _CALLS
    }
    answers["GetMemoryInfo_v2"] = _outcome(
        nvml, binding.nvmlDeviceGetMemoryInfo, handle, binding.nvmlMemory_v2
    )
    for kind in "Compute", "Graphics", "MPSCompute":
        call = f"Get{kind}RunningProcesses"
        answers[call] = _outcome(nvml, nvml.list_processes, call, handle)
    return answers


def _outcome(nvml: Nvml, function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    started = time.monotonic()
    outcome: dict[str, Any]
    try:
        answer = function(*arguments)
        if isinstance(answer, ctypes.Structure):
            answer = {field[0]: getattr(answer, field[0]) for field in answer._fields_}
        outcome = {"answer": answer}
    except nvml.binding.NVMLError as error:
        outcome = {"error": error.value}
    except UnicodeDecodeError as error:
        outcome = {"bytes": bytes(error.object).hex()}
    return {**outcome, "seconds": round(time.monotonic() - started, 4)}
