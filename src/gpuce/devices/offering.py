"""Which of a machine's cards a plain job may get. The others are held back for jobs that name them.

A program is built for one vendor's cards, and given another's it quietly works on the CPU.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from gpuce.model.device import USABLE_MEMORY, Device

# A display card has at most this much memory, and stands beside one that is this many times as large.
_DISPLAY_MEMORY, _TIMES_LARGER = 4 << 30, 4
# A card of these vendors that cannot be listed or measured still keeps its jobs off a lesser one.
_LARGE_CARDS, _PRESUMED_MEMORY = ("nvidia", "amd"), 16 << 30


def hold_back(devices: Sequence[Device], broken: Collection[str] = ()) -> list[Device]:
    """`broken` has the vendors whose driver is here and lists nothing, as after an upgrade."""
    unlisted = [
        Device(vendor, 0, f"?{vendor}", fault="its driver") for vendor in _LARGE_CARDS if vendor in broken
    ]
    gpus = [device for device in [*devices, *unlisted] if device.kind == "gpu"]
    largest = max((_size(gpu) for gpu in gpus if not _is_integrated(gpu)), default=0)
    lesser = {gpu.uuid for gpu in gpus if _is_lesser(gpu, largest)}
    real = [gpu for gpu in gpus if gpu.uuid not in lesser]
    # Where there is nothing better, an integrated GPU is the machine's compute card.
    plain = real or gpus
    main = _main_vendor(plain)
    offered = {gpu.uuid for gpu in gpus if gpu.solo or (gpu.vendor == main and gpu in plain)}
    by_model = {gpu.uuid for gpu in gpus if gpu.uuid in lesser and any(gpu.vendor == r.vendor for r in real)}
    return [
        device
        if device.kind != "gpu" or device.uuid in offered
        else device._replace(on_request=True, by_model=device.uuid in by_model)
        for device in devices
    ]


def assign(visible: Sequence[Device], masks: Mapping[str, str | None]) -> list[Device]:
    """Lifts the hold from the cards that a mask names. `masks` has each vendor's, if it is set."""
    # One list in the variables of several vendors, as Slurm writes it and as HIP reads CUDA's, is meant once.
    groups = [[one for one in visible if masks[one.vendor] == mask] for mask in set(masks.values()) if mask]
    # If it names only cards that are held back, it is the first vendor's, whose variable the others copy.
    meant = {_main_vendor([one for one in group if not one.on_request] or group[:1]) for group in groups}
    return [released(device) if device.vendor in meant else device for device in visible]


def released(device: Device) -> Device:
    return device._replace(on_request=False, by_model=False)


def how_to_get(device: Device) -> str | None:
    """For a card that is held back."""
    if device.by_model:
        return "a display card, only for jobs that name it with --gpu-model"
    return f"only for jobs with --gpu-vendor {device.vendor}" if device.on_request else None


def _main_vendor(gpus: Sequence[Device]) -> str | None:
    vendors = dict.fromkeys(gpu.vendor for gpu in gpus)
    return max(
        vendors, key=lambda vendor: sum(_size(gpu) for gpu in gpus if gpu.vendor == vendor), default=None
    )


def _size(gpu: Device) -> int:
    if gpu.vendor == "opencl":
        return 0  # It may be a CPU or an FPGA, whose memory says nothing.
    if known := gpu.memory_bytes or gpu.details.get("least_memory"):
        return int(known)
    # NVIDIA's driver knows the size of every card, so its silence is a reading that failed.
    unread = gpu.vendor == "nvidia" or (gpu.vendor in _LARGE_CARDS and gpu.fault)
    return _PRESUMED_MEMORY if unread else 0


def _is_integrated(gpu: Device) -> bool:
    return bool(gpu.details.get("integrated"))


def _is_lesser(gpu: Device, largest: int) -> bool:
    failed_opencl = gpu.vendor == "opencl" and bool(gpu.fault)
    return failed_opencl or _is_integrated(gpu) or _is_for_display(gpu, largest)


def _is_for_display(gpu: Device, largest: int) -> bool:
    # A card sold as 16G reports a little less.
    return not gpu.solo and 0 < _size(gpu) <= min(_DISPLAY_MEMORY, largest / USABLE_MEMORY / _TIMES_LARGER)
