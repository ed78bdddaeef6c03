"""One attempt, from its order to its receipt."""

from __future__ import annotations

import copy
import errno
import fcntl
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from gpuce.devices import claims
from gpuce.devices.machine import Machine
from gpuce.model.attempt import Order, Receipt
from gpuce.model.context import Context
from gpuce.model.device import Device
from gpuce.shepherd import files, probe, sampler, undo
from gpuce.shepherd.answers import Answers
from gpuce.shepherd.background import Background
from gpuce.shepherd.environment import Port, name_variables, own_variables
from gpuce.shepherd.events import Events
from gpuce.shepherd.program import not_started, straight_to_bash
from gpuce.shepherd.spawn import spawn
from gpuce.shepherd.steps import Failure, Step, steps_for
from gpuce.shepherd.supervisor import Supervisor
from gpuce.system import context, disk

if TYPE_CHECKING:
    from gpuce.shepherd.containers import Container
# Above the descriptors that shell scripts redirect, and below the smallest usual limit.
_CLAIM_DESCRIPTOR = 180
_SAVE_SECONDS = 30.0


class Shepherd:
    """What stays the same from one attempt to the next. `spawn_options` go to `subprocess.Popen`."""

    def __init__(self, events: Events, spawn: Callable[..., int] = spawn, **spawn_options: Any) -> None:
        self.events = events
        self.spawn = spawn
        self.spawn_options = spawn_options
        self.node = os.uname().nodename
        self.port = Port()
        self.context = context.capture()
        self._machine: Machine | None = None
        self._last_read: tuple[str, Context] = ("", {})

    def take(self, order: Order) -> bool:
        return files.take(order["files"], files.Taker(self.node, os.getpid(), order["token"]))

    def machine(self, order: Order) -> Machine:
        """The node's devices. Its reader process starts on first use, and is kept."""
        self._machine = self._machine or Machine(os.environ, order["settings"]["devices"])
        return self._machine

    def close_readers(self) -> None:
        """They keep the last job's devices open, and the system daemon leaves a shepherd no other process."""
        if self._machine is not None:
            self._machine.close()
        sampler.close_spare()

    def context_of(self, order: Order) -> Context:
        if self._last_read[0] != order["context"]:
            if (found := disk.read_json(order["context"])) is None:
                raise Failure("not_started", f"its environment is gone: {order['context']} was removed")
            self._last_read = order["context"], found
        return self._last_read[1]


class Attempt:
    """Steps work through its public attributes and methods."""

    def __init__(self, shepherd: Shepherd, order: Order, held: list[claims.Claim]) -> None:
        self.shepherd = shepherd
        self.order = order
        self.claims = held
        self.command = list(order["command"])
        self.cwd = order["cwd"]
        # Other folders that the program needs at their own paths, in a container too.
        self.folders: list[str] = []
        self.context: Context = {}
        # The program's variables are these, each over the one before. None removes a variable.
        self.inherited: dict[str, str] = {}
        self.named: dict[str, str] = {}
        self.variables: dict[str, str | None] = {}
        # Descriptors for standard input, output and error. None leaves the shepherd's own.
        self.streams: list[int | None] = [None, None, None]
        # Called in the child, between fork and exec.
        self.child_setup: list[Callable[[], None]] = []
        # Runs the job's own program, as opposed to those of its steps.
        self.launch: Callable[[list[str]], int] = self.execute
        # The step that has the program in a container, which a visitor must enter too.
        self.container: Container | None = None
        self.receipt: Receipt = {"node": shepherd.node, "started_at": time.time(), "warnings": []}
        self.supervisor = Supervisor(shepherd.events, order, self.tick, self.warn)
        self.answers = Answers(order["files"])
        # When it is to be stopped, as far as is known at its start, in seconds since 1970.
        self.deadline = time.time() + (order["spec"].get("time") or inf)
        self._began = time.monotonic()
        self._save_at = self._began + 1
        self._saved_progress = False
        self._saving = Background()
        self._saying: list[Background] = []
        self._steps: list[Step] = []
        self._opened: list[int] = []
        self._claim_copies: list[int] = []

    def run(self) -> Receipt:
        """Runs the program with its steps, and lets go of the devices. A failure is in the receipt."""
        self._guarded(self._run_program)
        for step in reversed(self._steps):
            self._guarded(step.end)
        if probe.is_probe(self):
            self._guarded(lambda: probe.report(self))
        self.report()
        self.receipt["ended_at"] = time.time()
        claims.release(self.claims)
        self._close_files()
        self._guarded(self.collect_answers)
        for step in self._steps:
            self._guarded(step.deliver)
        return self.receipt

    def write_receipt(self, durable: bool) -> None:
        """Where there is no room for all of it, the series and a long result go, and the rest fits in one block."""
        path, token = self.order["files"], self.order["token"]
        try:
            written = files.add_receipt(path, token, self.receipt, durable)
        except OSError as error:
            if error.errno not in disk.FULL:
                raise
            brief = copy.deepcopy(self.receipt)
            for device in brief.get("devices", ()):
                device.pop("series", None)
            self.answers.shorten(brief)
            written = files.add_receipt(path, token, brief, durable)
        if written:
            self.answers.tidy()
            if self._saved_progress:
                files.tidy(path)

    def collect_answers(self) -> None:
        self.answers.collect(self.receipt, self.warn)

    def environment(self, inherit: bool = True) -> dict[str, str]:
        merged = {**(self.inherited if inherit else {}), **self.named, **self.variables}
        return {name: value for name, value in merged.items() if value is not None}

    def execute(self, command: list[str], **overrides: Any) -> int:
        """Runs a program as part of the job, to its last process. Returns a status as `subprocess` does."""
        options = {
            "cwd": self.cwd,
            "env": self.environment(),
            "umask": self.context.get("umask", -1),
            **dict(zip(("stdin", "stdout", "stderr"), self.streams)),
            "close_fds": False,
            "preexec_fn": self._set_up_child if self.child_setup else None,
            **self.shepherd.spawn_options,
            **overrides,
        }
        try:
            pid = self.shepherd.spawn(command, options)
        except OSError as error:
            if error.errno == errno.ENOEXEC and "/" in command[0]:
                # As a shell would, take a file with no `#!` line for a shell script.
                return self.execute(["/bin/sh", *command], **overrides)
            raise not_started(command[0], options["cwd"], options["env"], error) from None
        return os.waitstatus_to_exitcode(self.supervisor.watch(pid))

    def open(self, path: str, flags: int) -> int:
        """Opens a file for the program. It is closed when the attempt ends."""
        umask = os.umask(self.context.get("umask", 0o077))
        try:
            self._opened.append(files.open_making_folders(path, flags, 0o666))
        except OSError as error:
            remedy = "; free some space, then retry it" if error.errno in disk.FULL else ""
            raise Failure("not_started", f"cannot open {path}: {error.strerror}{remedy}") from None
        finally:
            os.umask(umask)
        return self._opened[-1]

    def warn(self, warning: str, aloud: bool = False) -> None:
        """One that is `aloud` cannot wait for the receipt, and goes to the job's standard error too."""
        if warning not in self.receipt["warnings"]:
            self.receipt["warnings"].append(warning)
            self._save_at = 0
            if aloud:
                errors = 2 if self.streams[2] is None else self.streams[2]
                self._saying.append(Background())
                self._saying[-1].start(lambda: _say(errors, f"gpuce: warning: {warning}\n"))

    def save_progress(self, wait: bool = False) -> None:
        """It is left out while the last one is still being written."""
        self.report()
        self._saved_progress, progress = True, copy.deepcopy(self.receipt)
        path, token = self.order["files"], self.order["token"]
        self._saving.start(lambda: files.write_progress(path, token, {**self.answers.so_far(), **progress}))
        if wait:
            self._saving.wait()

    def save_ending(self) -> None:
        """Before a slow delivery. If this shepherd is killed during that, the program need not run again."""
        self._saved_progress, progress = True, self.receipt.copy()
        del progress["ended_at"]
        with suppress(OSError):
            files.write_progress(self.order["files"], self.order["token"], {**progress, "delivering": True})

    def prepare(self) -> None:
        """The job's context, streams and devices, before any step."""
        self.context = self.shepherd.context_of(self.order)
        self.child_setup += context.adjustments(self.context, self.shepherd.context)
        self.inherited = {} if self.order["spec"].get("clean_env") else self.context["environ"]
        if "shared_logs" in self.order:
            self._empty_shared_logs()
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self.order["append"] else os.O_TRUNC)
        for number, path in (1, self.order["stdout"]), (2, self.order["stderr"]):
            if path is not None:
                self.streams[number] = self.open(path, flags)
        if self.order["append"] and self.streams[1:] != [None, None]:
            sizes = (0 if log is None else os.fstat(log).st_size for log in self.streams[1:])
            files.write_log_start(self.order["files"], files.LogStart(self.order["attempt"], *sizes))

    def _empty_shared_logs(self) -> None:
        # Loading OpenSSL for its hash would add a tenth to every shepherd's start.
        from gpuce.shepherd.sharedlogs import empty_once

        try:
            empty_once(self.order)
        except OSError as error:
            raise Failure(
                "not_started", f"cannot open {error.filename or 'its log'}: {error.strerror}"
            ) from None

    def _run_program(self) -> None:
        self.prepare()
        name_variables(self)
        self.bind()
        for complaint in undo.recover([device["uuid"] for device in self.order["devices"]]):
            self.warn(complaint)
        for step in steps_for(self):
            if self.supervisor.cause is None:
                self._steps.append(step)
                step.begin()
        if self.supervisor.cause is None:
            self.supervisor.on_cards = self._on_cards
            try:
                status = self.launch(straight_to_bash(self) or self.command)
            finally:
                self.supervisor.on_cards = None
            self.receipt["exit_code"] = status if status >= 0 else None
            self.receipt["signal"] = -status if status < 0 else None
            self.after_program()
        if self.supervisor.cause is not None:
            raise Failure(self.supervisor.cause, self.supervisor.message or "")

    def allowed_devices(self) -> list[Device]:
        """Those that its target lets it choose from."""
        return [Device(**fields) for fields in self.order["devices"]]

    def after_program(self) -> None:
        """The job still has its devices, and its steps have not ended."""

    def idle_elsewhere(self) -> float:
        """For how long the job's devices on other nodes have all been idle."""
        return inf

    def bind(self) -> None:
        self.receipt["devices"] = [
            {
                "index": one["index"],
                "uuid": one["uuid"],
                "model": one["model"],
                "vendor": one["vendor"],
                "kind": one["kind"],
            }
            for one in self.order["devices"]
        ]
        base = self.environment(inherit="image" not in self.order["spec"])
        self.variables.update(own_variables(self, base))
        if port := self.variables["GPUCE_PORT"]:
            self.receipt["port"] = int(port)
        # The program holds the claims too, so they stand even if this shepherd is killed.
        lowest = min(_CLAIM_DESCRIPTOR, self.shepherd.context["limits"]["NOFILE"][0] // 2 + 52)
        self._claim_copies = [fcntl.fcntl(claim.fileno(), fcntl.F_DUPFD, lowest) for claim in self.claims]

    def _on_cards(self) -> set[int]:
        if not self.order["devices"]:
            return set()
        machine = self.shepherd.machine(self.order)
        try:
            readings = [machine.read(Device(**fields)) for fields in self.order["devices"]]
        finally:
            machine.close()
        return {process.pid for reading in readings for process in reading.processes or ()}

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
            return
        except Failure as error:
            failure = error
        except Exception as error:
            failure = Failure("shepherd_failure", f"gpuce failed on {self.shepherd.node}: {error!r}")
        if self.receipt.get("cause"):
            self.warn(str(failure))
            return
        self.receipt["cause"], self.receipt["message"] = failure.cause, str(failure)
        if failure.exit_code is not None:
            self.receipt["exit_code"] = failure.exit_code

    def _close_files(self) -> None:
        """The claims' copies go first, since the rest may have to wait for a file server."""
        for descriptor in self._claim_copies:
            os.close(descriptor)
        for work in self._saving, *self._saying:
            work.wait()
        for descriptor in self._opened:
            try:
                os.close(descriptor)
            except OSError as error:
                # A network file system says only now that it could not store what the program wrote.
                self.warn(f"some of its output was lost: {error.strerror}")

    def _set_up_child(self) -> None:
        for action in self.child_setup:
            action()

    def report(self) -> None:
        """Brings the receipt up to date."""
        self.receipt["seconds"] = time.monotonic() - self._began
        self.receipt["cpu_seconds"] = round(self.supervisor.cpu_seconds(), 6)
        if self.supervisor.ever_warned:
            self.receipt["warned"] = True
        for step in self._steps:
            step.report()

    def tick(self) -> float:
        soonest = min([step.tick() for step in self._steps], default=_SAVE_SECONDS)
        now = time.monotonic()
        if now >= self._save_at:
            self.save_progress()
            for claim in self.claims:
                claims.drain(claim)
            # Often while the job is young, so that little of a short one's use can be lost.
            self._save_at = now + min(max((now - self._began) / 4, 1), _SAVE_SECONDS)
        return min(soonest, self._save_at - now)


def _say(descriptor: int, line: str) -> None:
    """Unless that would block for ever, as with a pipe that nobody reads."""
    if select.select([], [descriptor], [], 0)[1]:
        os.write(descriptor, os.fsencode(line))
