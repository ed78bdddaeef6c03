"""Uses the real `gpuce` command as a person would, with a state folder and settings of its own.

Helpers that only watch a job or clear up ask the running daemon directly where they can, since a command costs
far more than its call.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gpuce.api import calls
from gpuce.api.calls import Call, Given, Params, Result
from gpuce.connections.local import SocketConnection
from gpuce.model.errors import GpuceError
from gpuce.system import tree

T = TypeVar("T")
Word = str | int | Path
_PROGRAM = [sys.executable, "-m", "gpuce"]
_COMMAND_SECONDS = 240
_CHANGES_THE_CLIENT = {"GPUCE_SERVER", "PYTHONPATH", "LD_PRELOAD"}


def eventually(probe: Callable[[], T | None], what: str = "the condition", timeout: float = 90) -> T:
    """The probe's first true result. The timeout only ends a hopeless test; it measures nothing."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return result


def _outer_environ() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("GPUCE_", "CUDA_"))}


class Driver:
    """Works in `folder`. `prefix` is put before each command, to become another user or enter a lab."""

    def __init__(
        self, folder: Path, environ: Mapping[str, str] | None = None, prefix: Sequence[str] = ()
    ) -> None:
        self.folder = folder
        self.home = folder / "state"
        self.prefix = list(prefix)
        self.program = list(_PROGRAM)
        self.environ = {
            "GPUCE_HOME": str(self.home),
            "GPUCE_CONFIG": str(folder / "config.toml"),
            **(environ or {}),
        }
        self.configure("")

    def configure(self, settings: str) -> None:
        self.write("config.toml", settings)

    def write(self, name: str, content: str | bytes, mode: int = 0o644) -> Path:
        path = self.folder / name
        # A program cannot be written to while a job is starting it.
        draft = path.with_name(f".{path.name}.new") if mode & 0o111 else path
        draft.write_bytes(os.fsencode(content))
        draft.chmod(mode)
        draft.replace(path)
        return path

    def spawn(
        self, *words: Word, env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[str]:
        """Starts any program as gpuce's user, with its streams piped."""
        variables = [f"{name}={value}" for name, value in {**self.environ, **(env or {})}.items()]
        command = [*self.prefix, "env", "-C", str(self.folder), *variables, *map(str, words)]
        piped: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            command, env=_outer_environ(), encoding="utf-8", errors="surrogateescape", **(piped | options)
        )

    def execute(
        self, *words: Word, status: int | None = 0, input: str = "", **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Runs any program, and checks its exit status unless `status` is None."""
        with self.spawn(*words, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=_COMMAND_SECONDS)
            except BaseException:
                process.kill()
                raise
        said = (
            f"{' '.join(map(str, words))} exited with {process.returncode}\n{stdout[-2000:]}{stderr[-2000:]}"
        )
        assert status is None or process.returncode == status, said
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def __call__(self, *words: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a gpuce command."""
        result = self.execute(*self.program, *words, **options)
        assert words[0] in ("logs", "run") or "Traceback" not in result.stderr, result.stderr
        return result

    def start(self, *words: Word, **options: Any) -> subprocess.Popen[str]:
        return self.spawn(*self.program, *words, **options)

    def json(self, command: str, *words: Word, **options: Any) -> Any:
        return json.loads(self(command, "--json", *words, **options).stdout)

    def sweep(self, *words: Word, **options: Any) -> list[int]:
        return [int(line) for line in self("submit", *words, **options).stdout.splitlines()]

    def submit(self, *words: Word, **options: Any) -> int:
        (job,) = self.sweep(*words, **options)
        return job

    def refusal(self, *words: Word, **options: Any) -> str:
        """The message of a command that must be refused."""
        return self(*words, status=2, **options).stderr

    def show(self, job: int) -> Any:
        return self._ask(calls.SHOW, {"job": str(job)}) or self.json("show", job)

    def reach(self, job: int, state: str) -> Any:
        """The job, once it is in this state."""

        def probe() -> Any:
            shown = self.show(job)
            assert shown["state"] == state or not shown["ended_at"], f"it ended otherwise: {shown}"
            return shown if shown["state"] == state else None

        return eventually(probe, f"job {job} to be {state}")

    def finish(self, job: int) -> Any:
        """The job, once it has ended in any way."""
        if not self._await([str(job)]):
            self("wait", job, status=None)
        return self.show(job)

    def output(self, job: int) -> str:
        """The standard output of a job, which must succeed."""
        shown, logs = self.finish(job), self("logs", job)
        assert shown["state"] == "succeeded", f"{shown}\n{logs.stderr}"
        return logs.stdout

    def daemon_pid(self) -> int | None:
        pid: int | None = (self._ask(calls.STATUS, {}) or self.json("daemon", "status"))["pid"]
        return pid

    def kill_daemon(self) -> None:
        if pid := self.daemon_pid():
            self.execute("sh", "-c", f"kill -KILL {pid}", status=None)

    def close(self) -> None:
        """Ends every job, and the daemon."""
        if not self.home.exists():
            return
        if not self._cancel_all():
            self("cancel", "--all", status=None)
            self.execute("timeout", "60", *self.program, "wait", "--all", status=None)
        if pid := self._ask(calls.STOP, {}):
            eventually(lambda: tree.birth(pid) is None, "the daemon to stop")
        else:
            self("daemon", "stop", status=None)

    def _cancel_all(self) -> bool:
        """Whether asking directly has ended every job."""
        everything = calls.job_filter()
        self._ask(calls.CONTROL, {"verb": "cancel", "asked_at": time.time(), "options": {}, **everything})
        left = self._ask(calls.SELECT, {**everything, "unfinished": True})
        return left is not None and (not left or self._await(left))

    def _await(self, ids: list[str]) -> bool:
        """Whether asking directly has seen the jobs end."""
        progress = self._ask(calls.WAIT, {"ids": ids, "timeout": calls.LONGEST_WAIT, "strict": True})
        return progress is not None and progress["done"]

    def _ask(self, call: Call[Params, Result], params: Given[Params]) -> Result | None:
        """None if it takes the command: to be someone or somewhere else, to start a daemon, or to show an error."""
        environ = _outer_environ() | self.environ
        relative = any(not os.path.isabs(environ.get(name, "/")) for name in ("GPUCE_HOME", "GPUCE_CONFIG"))
        if self.prefix or self.program != _PROGRAM or _CHANGES_THE_CLIENT & self.environ.keys() or relative:
            return None
        try:
            with SocketConnection(environ) as connection:
                return connection.call_if_running(call, params)
        except GpuceError:
            return None
