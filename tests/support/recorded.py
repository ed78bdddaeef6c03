"""Real cards as their vendors' tools printed them, put into the stand-in and into sysfs trees."""

import csv
import json
import re
import uuid
from xml.etree import ElementTree

from tests.support import needs

_THROTTLE_BITS = {
    "gpu_idle": 0x1,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
_MODES = {"Default": 0, "Prohibited": 2, "Exclusive_Process": 3}
# Recorded pids would name unrelated processes here.
_UNSEEN = 1 << 30


def nvidia_smi(standin, name):
    """The cards of a file from `nvidia-smi -q -x`. What it has as N/A, the stand-in does not support."""
    log = ElementTree.parse(needs.public(f"devices/nvidia-smi/{name}.xml")).getroot()
    driver = _number(log, "driver_version")
    if driver and driver <= 470:
        standin.use_driver(470 if driver > 340 else 340)
    standin.gpus, standin.rows = [], []
    for gpu in log.iter("gpu"):
        card = f"GPU-{uuid.uuid4()}"
        standin.gpus.append({"uuid": card, **_card(gpu)})
        for part in gpu.findall("mig_devices/mig_device"):
            ids = {"gi": _number(part, "gpu_instance_id"), "ci": _number(part, "compute_instance_id")}
            standin.add("mig", parent=card, uuid=f"MIG-{uuid.uuid4()}", **ids, **_memory(part))
        for process in gpu.iter("process_info"):
            keys = {"mem": _number(process, "used_memory"), "type": process.findtext("type", "C")}
            standin.add("proc", on=card, pid=_UNSEEN + _number(process, "pid"), **keys)
    standin.save()


def nvidia_query(standin, name):
    """From `nvidia-smi --query-gpu`, which lists no processes, as a container's driver may not."""
    with needs.public(f"devices/nvidia-smi/{name}.csv").open() as file:
        rows = list(csv.DictReader(file, skipinitialspace=True))
    standin.resize(len(rows))
    for index, row in enumerate(rows):
        used, free = int(row["memory.used [MiB]"]), int(row["memory.free [MiB]"])
        readings = {"temp": row["temperature.gpu"], "util": row["utilization.gpu [%]"]}
        standin.set(index, name=row["name"], mem_total=used + free, mem_used=used, mem_reserved=0, **readings)


def rocm_smi(tree, name, screen):
    """The tool reads sysfs, so its figures go back into the files that they came from."""
    text = needs.public(f"devices/rocm-smi/{name}").read_text()
    if name.endswith(".csv"):
        cards = csv.DictReader(line for line in text.splitlines() if "," in line)
    else:
        cards = [card for key, card in json.loads(text).items() if key.startswith("card")]
    for number, card in enumerate(cards):
        files = {
            "device/boot_vga": int(screen),
            "device/gpu_busy_percent": card["GPU use (%)"],
            "device/mem_info_vram_total": card["VRAM Total Memory (B)"],
            "device/mem_info_vram_used": card["VRAM Total Used Memory (B)"],
            "device/hwmon/hwmon0/temp1_input": round(1000 * float(card["Temperature (Sensor edge) (C)"])),
        }
        tree.add_card(number, "0x1002", "amdgpu", f"0000:{number + 1:02x}:00.0", files)


def xpu_smi(tree, name):
    def read(part):
        return json.loads(needs.public(f"devices/xpu-smi/{name}-{part}.json").read_text())

    first = read("discovery-d0")
    for card in read("discovery")["device_list"]:
        files = {
            "device/device": card["pci_device_id"],
            "lmem_total_bytes": first["memory_physical_size_byte"],
            "lmem_avail_bytes": first["memory_free_size_byte"],
        }
        tree.add_card(card["device_id"], "0x8086", "i915", card["pci_bdf_address"], files)


def _card(gpu):
    active = [reason.tag for reason in gpu.iter() if reason.text == "Active"]
    errors = [one for one in gpu.findall("ecc_errors/volatile//*") if "uncorrectable" in one.tag]
    errors += gpu.findall("ecc_errors/volatile/double_bit/total")
    rows = gpu.find("remapped_rows/remapped_row_corr/..")
    power = _number(gpu, ".//power_draw") or _number(gpu, ".//instant_power_draw")
    return {
        "name": gpu.findtext("product_name"),
        **_memory(gpu),
        "util": _number(gpu, "utilization/gpu_util"),
        "temp": _number(gpu, "temperature/gpu_temp"),
        "temp_slowdown": _number(gpu, "temperature/gpu_temp_slow_threshold"),
        "temp_max": _number(gpu, "temperature/gpu_temp_max_gpu_threshold"),
        "throttle": sum(bit for name, bit in _THROTTLE_BITS.items() if any(t.endswith(name) for t in active)),
        "power_mw": power and 1000 * power,
        "mode": _MODES.get(gpu.findtext("compute_mode")),
        "mig": {"Enabled": 1, "Disabled": 0}.get(gpu.findtext("mig_mode/current_mig")),
        "ecc": int(gpu.findtext("ecc_mode/current_ecc") == "Enabled"),
        "ecc_uncorrected": sum(_number(one, ".") or 0 for one in errors),
        "retire_pending": {"Yes": 1, "No": 0}.get(gpu.findtext("retired_pages/pending_retirement")),
        "remapped": None
        if rows is None
        else ",".join({"Yes": "1", "No": "0"}.get(n.text, n.text) for n in rows[:4]),
    }


def _memory(device):
    return {
        f"mem_{part}": _number(device, f"fb_memory_usage/{part}") for part in ("total", "reserved", "used")
    }


def _number(element, path):
    found = re.match(r"\d+", element.findtext(path, "").strip())
    return int(found[0]) if found else None
