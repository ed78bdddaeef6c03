"""Runs a scheduler's commands: as lists of words, in the submitter's environment, and for a bounded time."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpuce.model.errors import GpuceError
from gpuce.model.units import format_size
from gpuce.system import owners
from gpuce.system.memoryfile import in_memory

# A command that runs as a user can be made by that user to print without end.
_MOST_OUTPUT = 256 << 20
_MOST_SAID = 16_000


class Unreadable(GpuceError):
    """A scheduler's answer is not what was expected, so nothing may be concluded from it."""


def unexpected(source: str, output: str) -> Unreadable:
    return Unreadable(f"{source} printed something unexpected: {output.strip()[:200]!r}")


class CommandFailed(GpuceError):
    """`status` is None if the command gave no answer, so that it may or may not have had its effect."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class NotInstalled(CommandFailed):
    pass


@dataclass(frozen=True)
class Shell:
    environ: Mapping[str, str]
    timeout: float
    cwd: str = "/"
    # Descriptors that a command keeps open for as long as it lives.
    keep: tuple[int, ...] = ()
    # Whose jobs are meant, if the commands run as someone else.
    about: tuple[int, ...] = ()
    # The account that they run as, where a scheduler refuses root.
    runs_as: int | None = None
    # Gets what commands that succeed write to their standard error, such as a site's warning.
    remarks: list[str] | None = None

    @property
    def user(self) -> owners.Account:
        """Whose jobs the commands are about. Under the system daemon, that is not this process's user."""
        return self.users[0]

    @property
    def users(self) -> list[owners.Account]:
        """There are several only in the `status` and `history` of a scheduler that `lists_many_users`."""
        return list(map(owners.account, self.about or [owners.current_uid()]))

    def __call__(self, *command: str, stdin: str = os.devnull, text: str | None = None) -> str:
        """The standard output of a command that must succeed. It reads `text`, or else the file `stdin`."""
        return self.run(command, stdin=stdin, text=text).stdout

    def without(self, *prefixes: str) -> Shell:
        """The same, less the variables that begin so."""
        kept = {name: value for name, value in self.environ.items() if not name.startswith(prefixes)}
        return replace(self, environ=kept)

    def run(
        self,
        command: Sequence[str],
        ok: Collection[int] | None = (0,),
        stdin: str = os.devnull,
        text: str | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Raises CommandFailed, in the command's own words, unless its status is in `ok`. None accepts any."""
        path = os.path.join(self.cwd, stdin)
        with open(path, "rb") if text is None else in_memory(text.encode(errors="replace")) as source:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=source,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=self.cwd,
                    env={**self.environ, "PWD": self.cwd},
                    **owners.spawn_options(owners.current_uid() if self.runs_as is None else self.runs_as),
                    pass_fds=self.keep,
                    start_new_session=True,
                )
            except FileNotFoundError:
                message = f"{command[0]} is not on your PATH; use a host that has it, or load its module"
                raise NotInstalled(message, 127) from None
            except OSError as error:
                raise CommandFailed(f"cannot run {command[0]}: {error.strerror}", 126) from None
        with process:
            try:
                stdout, stderr = _outputs(process, command[0], self.timeout)
            except CommandFailed:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        result = subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
        if result.returncode < 0 or (ok is not None and result.returncode not in ok):
            raise failure(result)
        if self.remarks is not None and result.returncode == 0 and stderr.strip():
            self.remarks.append(whole(stderr))
        return result


def _outputs(process: subprocess.Popen[bytes], name: str, timeout: float) -> list[str]:
    """Its standard output and standard error, once it has ended."""
    assert process.stdout is not None and process.stderr is not None
    outputs, deadline = [bytearray(), bytearray()], time.monotonic() + timeout
    with selectors.PollSelector() as streams, suppress(subprocess.TimeoutExpired):
        for stream, output in zip((process.stdout, process.stderr), outputs, strict=True):
            streams.register(stream, selectors.EVENT_READ, output)
        while streams.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in streams.select(left):
                key.data.extend(piece := os.read(key.fd, 1 << 16))
                if not piece:
                    streams.unregister(key.fd)
            if sum(map(len, outputs)) > _MOST_OUTPUT:
                raise CommandFailed(f"{name} printed more than {format_size(_MOST_OUTPUT)}", None)
        if not streams.get_map():
            process.wait(deadline - time.monotonic())
            return [output.decode(errors="replace").replace("\r\n", "\n") for output in outputs]
    raise CommandFailed(f"{name} gave no answer within {timeout:g} s", None)


def failure(result: subprocess.CompletedProcess[str]) -> CommandFailed:
    message = (
        whole(result.stderr)
        or whole(result.stdout)
        or f"{result.args[0]} exited with status {result.returncode}"
    )
    return CommandFailed(message, result.returncode if result.returncode >= 0 else None)


def whole(said: str) -> str:
    """A command's words, line for line. Past any length that a person would read, the middle is left out."""
    text, half = "\n".join(line.rstrip() for line in said.splitlines() if line.strip()), _MOST_SAID // 2
    return text if len(text) <= _MOST_SAID else f"{text[:half]}\n[…]\n{text[-half:]}"
