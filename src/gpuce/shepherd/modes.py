"""A job's compute mode: set before its program, and put back after it. What cannot be done is a warning."""

from __future__ import annotations

import os
import subprocess
from typing import TypedDict

from gpuce.devices.machine import Machine
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, DeviceJson
from gpuce.shepherd.steps import Step
from gpuce.shepherd.undo import Undo


class _ModeChanges(TypedDict):
    settings: DevicesSection
    mode: str
    # Each device, with the mode that it had.
    changes: list[tuple[DeviceJson, str]]


class ComputeMode(Step):
    _undo: Undo | None = None

    def begin(self) -> None:
        attempt, order = self.attempt, self.attempt.order
        mode = order["spec"]["gpu_mode"]
        if mode == "exclusive_thread":
            mode = "exclusive_process"
            attempt.warn("drivers no longer have the compute mode exclusive_thread; using exclusive_process")
        gpus = [Device(**fields) for fields in order["devices"] if fields["kind"] == "gpu"]
        if not gpus:
            attempt.warn(f"the compute mode {mode} was not set: the node shows no GPU driver")
            return
        machine = attempt.shepherd.machine(order)
        changes = []
        for gpu in gpus:
            reading = machine.read(gpu)
            if reading.mode is None:
                why = reading.fault or "the device has no compute modes"
                attempt.warn(f"the compute mode {mode} was not set on {gpu.label}: {why}")
            elif reading.mode != mode:
                changes.append((gpu, reading.mode))
        if not changes:
            return
        settings = order["settings"]["devices"]
        facts: _ModeChanges = {
            "settings": settings,
            "mode": mode,
            "changes": [(gpu.to_json(), old) for gpu, old in changes],
        }
        self._undo = Undo(attempt, restore_modes, facts, [gpu.uuid for gpu, _ in changes])
        for gpu, _ in changes:
            if refusal := _set(machine, settings, gpu, mode):
                attempt.warn(f"the compute mode {mode} was not set on {gpu.label}: {refusal}")

    def end(self) -> None:
        if self._undo:
            self._undo.now()


def restore_modes(facts: _ModeChanges) -> list[str]:
    # A reader of its own, since a guardian cannot share the shepherd's.
    machine = Machine(os.environ, facts["settings"])
    complaints = []
    for fields, old in facts["changes"]:
        # In a note that 0.1.1 left, the fields are a list.
        gpu = Device(*fields) if isinstance(fields, list) else Device(**fields)
        # Any other mode was never changed, or has since been chosen by someone else.
        still_ours = machine.read(gpu).mode in (facts["mode"], None)
        if still_ours and (refusal := _set(machine, facts["settings"], gpu, old)):
            complaints.append(
                f"the compute mode of {gpu.label} was not put back: {refusal}. "
                f"As root, run `nvidia-smi -i {gpu.uuid} -c {old.upper()}`"
            )
    machine.close()
    return complaints


def _set(machine: Machine, settings: DevicesSection, gpu: Device, mode: str) -> str | None:
    """Returns why it could not, if so."""
    refusal = machine.set_mode(gpu, mode)
    if refusal is None or not (helper := settings.get("mode_helper")):
        return refusal
    try:
        result = subprocess.run(
            [*helper, gpu.uuid, mode],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=settings["timeout"],
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot run the mode_helper {helper[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"the mode_helper {helper[0]} did not finish within {settings['timeout']:g} s"
    if result.returncode:
        said = " ".join((result.stderr or result.stdout).split())[-200:]
        return f"the mode_helper {helper[0]} failed: {said or f'status {result.returncode}'}"
    return None if machine.read(gpu).mode == mode else f"the mode_helper {helper[0]} left it as it was"
