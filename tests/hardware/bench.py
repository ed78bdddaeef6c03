"""One card, gpuce confined to it, and programs to put on it."""

import contextlib
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from gpuce.devices.machine import Machine
from gpuce.shepherd.containers.paths import driver_mounts
from gpuce.testing.driver import eventually
from tests.support.metered import measured, showing

GIB = 1 << 30
# Seconds after which a test is hopeless.
_PATIENCE = 60


class Load:
    """One run of load.py."""

    def __init__(self, folder, kind, size=0, seconds=None):
        self._name = folder / f"{kind}-{uuid4().hex[:8]}"
        self.command = [sys.executable, "load.py", kind, size, self._name, *([seconds] if seconds else [])]
        self.stop_file = self._name.with_suffix(".stop")
        self.job = None

    @property
    def report(self):
        """None until it is on the card."""
        path = self._name.with_suffix(".json")
        return json.loads(path.read_text()) if path.exists() else None

    def stop(self):
        self.stop_file.touch()


class Bench:
    def __init__(self, gpuce, uuid):
        self.gpuce, self.uuid = gpuce, uuid
        gpuce.environ["CUDA_VISIBLE_DEVICES"] = uuid
        # Another user may be unable to read the checkout.
        for name in "load.py", "witness.py":
            gpuce.write(name, Path(__file__).with_name(name).read_text())

    def row(self):
        """The card in `gpuce gpus`."""
        return next(row for row in self.gpuce.json("gpus") if row["uuid"] == self.uuid)

    def witness(self):
        """The card as NVML shows it."""
        return json.loads(self.gpuce.execute(sys.executable, "witness.py").stdout)[self.uuid]

    def wait_until(self, state):
        with self._explained():
            return eventually(
                lambda: (row := self.row())["state"] == state and row, f"a {state} card", _PATIENCE
            )

    def grant(self):
        """The card, and what a container that is given it gets."""
        with contextlib.closing(Machine({**os.environ, **self.gpuce.environ}, {})) as machine:
            (card,) = [device for device in machine.discover() if device.uuid == self.uuid]
            return card, machine.grant([card])

    def not_in_a_container(self, paths):
        """Those of the host's files that a container with the card would lack."""
        sources = [Path(mount.source).resolve() for mount in driver_mounts(self.grant()[1].mounts, ["/lib"])]
        return [path for path in paths if not any(map(Path(path).resolve().is_relative_to, sources))]

    def submit(self, kind, size=0, *options, seconds=None):
        load = Load(self.gpuce.folder, kind, size, seconds)
        load.job = self.gpuce.submit(*options, "--", *load.command)
        return load

    def start(self, kind, size=0, *options):
        return self.wait_for(self.submit(kind, size, *options))

    def wait_for(self, load):
        """Returns once the job's program is on the card."""
        with self._explained():
            eventually(
                lambda: load.report or self.gpuce.show(load.job)["ended_at"], "the job's start", _PATIENCE
            )
        assert load.report, f"{self.gpuce.show(load.job)['reason']}\n{self.gpuce('logs', load.job).stderr}"
        return load

    def measure(self, job, seconds):
        """Returns once the meter has read a running job for that long from now."""
        so_far = datetime.now(UTC) - datetime.fromisoformat(self.gpuce.reach(job, "running")["started_at"])
        showing(self.gpuce, job, measured(so_far.total_seconds() + seconds), f"{seconds} s of readings")

    def finish(self, load):
        """Ends a job, which must succeed, and returns what it used of the card."""
        load.stop()
        self.gpuce.output(load.job)
        (used,) = self.gpuce.show(load.job)["usage"]["devices"]
        return used

    def look(self, *options, prefix=()):
        """The UUIDs of the cards that CUDA shows a job."""
        job = self.gpuce.submit(*options, "--", *prefix, sys.executable, "load.py", "look")
        return json.loads(self.gpuce.output(job))

    @contextlib.contextmanager
    def outsider(self):
        """A program that opens the card outside the queue, and does nothing with it."""
        load = Load(self.gpuce.folder, "hold")
        with self.gpuce.spawn(*load.command) as process:
            try:
                eventually(lambda: load.report or process.poll() is not None, "the outsider's start")
                assert load.report, process.stderr.read()
                yield load
            finally:
                load.stop()
                process.communicate()

    @contextlib.contextmanager
    def _explained(self):
        """Time on a card is scarce, so a failure says at once what gpuce and NVML saw."""
        try:
            yield
        except AssertionError as error:
            error.add_note(f"gpuce: {self.row()}\nNVML: {self.witness()}")
            raise
