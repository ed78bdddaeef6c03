"""Prints what NVML says of each card that it shows, by UUID. It shares no code with gpuce."""

import json

import pynvml


def optional(call, *arguments):
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def describe(card):
    memory = pynvml.nvmlDeviceGetMemoryInfo(card)
    millijoules = optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, card)
    return {
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "model": optional(pynvml.nvmlDeviceGetName, card),
        "total": memory.total,
        "free": memory.free,
        "load": optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu),
        "joules": None if millijoules is None else millijoules / 1000,
        "pids": [one.pid for one in optional(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ()],
    }


if __name__ == "__main__":
    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    print(json.dumps({pynvml.nvmlDeviceGetUUID(card): describe(card) for card in cards}))
