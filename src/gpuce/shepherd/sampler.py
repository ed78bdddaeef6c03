"""Reads devices in a thread, so that a slow or hung driver never holds up the shepherd."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from gpuce.devices.machine import Machine
from gpuce.model.attempt import DevicesSection
from gpuce.model.device import Device, Reading
from gpuce.system import tree

# A reader process is dear to start, so it is kept for the shepherd's next attempt.
_spare: list[Machine] = []
# A card that its driver has put to sleep takes seconds to open, in which the job's own go unread.
_OTHERS_SHARE = 0.05


def close_spare() -> None:
    while _spare:
        _spare.pop().close()


class Sample(NamedTuple):
    at: float
    device: Device
    reading: Reading
    loads: dict[int, float] | None


class Sampler:
    """Its `Machine` is its own, since other steps use the shepherd's from the main thread."""

    def __init__(self, devices: Sequence[Device], shared: bool, settings: DevicesSection) -> None:
        self.samples: deque[Sample] = deque()
        self._devices = devices
        self._shared = shared
        self._machine = _spare.pop() if _spare else Machine(os.environ, settings)
        self._thread: threading.Thread | None = None
        self._asked_at = 0.0
        self._others_from = 0.0
        self._closed = False

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def ask(self, others_too: bool) -> bool:
        """Starts a round of readings, unless one is under way."""
        if self.busy:
            return False
        self._asked_at = time.monotonic()
        thread = threading.Thread(target=self._read, args=[others_too], daemon=True)
        try:
            # Not in the thread, or the job's processes could be listed before the reader is known.
            tree.note_reader(self._machine.reader.start())
            thread.start()
        except (OSError, RuntimeError):
            return False  # The job has used up its owner's processes.
        self._thread = thread
        return True

    def wait(self, patience: float) -> None:
        """Until the round is over, or has lasted this long."""
        if self._thread is not None:
            self._thread.join(max(self._asked_at + patience - time.monotonic(), 0))

    def close(self) -> None:
        self._closed = True
        if self.busy:
            self._machine.close()
        else:
            _spare.append(self._machine)

    def _read(self, others_too: bool) -> None:
        try:
            for device in self._devices:
                self._sample(device, self._shared)
            if others_too and not self._closed and (started := time.monotonic()) >= self._others_from:
                held = {device.uuid for device in self._devices}
                for device in self._machine.devices or self._machine.discover():
                    if device.uuid not in held:
                        self._sample(device, False)
                if not self._closed and self._machine.opened - held:
                    self._machine.let_go()
                self._others_from = started + (time.monotonic() - started) / _OTHERS_SHARE
        except Exception as error:
            failed = Reading(fault=f"it could not be read: {error}")
            self.samples.extend(Sample(time.monotonic(), device, failed, None) for device in self._devices)
        if self._closed:
            self._machine.close()

    def _sample(self, device: Device, with_loads: bool) -> None:
        if not self._closed:
            reading = self._machine.read(device)
            loads = self._machine.process_loads(device) if with_loads and not self._closed else None
            self.samples.append(Sample(time.monotonic(), device, reading, loads))
