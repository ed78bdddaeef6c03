"""Running commands on a host with the user's own ssh and its settings.

Logging in and running are kept apart. A login leaves a *master*, and only `_log_in` makes one. Commands go through
a master or fail, so none of them can prompt, or count towards the locking of an account.
"""

from __future__ import annotations

import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE

from gpuce.connections.answers import plain
from gpuce.connections.ssh import failures
from gpuce.connections.ssh.destination import SCHEME, SshDestination
from gpuce.connections.ssh.failures import SSH_FAILED, LoginRefused
from gpuce.connections.ssh.loginfiles import LoginFiles, is_listening
from gpuce.connections.ssh.wire import Selector
from gpuce.model.errors import Unreachable

# From the home folder. No quoting suits every shell, so a remote command is only plain words.
LAUNCHER = ".local/share/gpuce/bin/gpuce"
# The settings that would get in the way. An older ssh lacks some, so each is given only if `ssh -G` shows it.
_OVERRIDES = {
    "remotecommand": "none",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
    "clearallforwardings": "yes",
    "forwardagent": "no",
    "forwardx11": "no",
    "permitlocalcommand": "no",
    "tunnel": "no",
    "loglevel": "INFO",
}
_IDENTITY = "user", "hostname", "port", "proxyjump", "proxycommand"
# Even a host that answers may take this long over a login, or over the shell's own files.
LEAST_SECONDS_TO_START = 15
_MOST_COMPLAINTS = 64 << 10


class OpenSsh:
    """With `unattended` it never prompts, and after one refused login it tries no other until `log_in`.

    Every trouble is raised as `Unreachable`. `name` is the host's as a target, if it is one.
    """

    def __init__(
        self,
        address: str,
        environ: Mapping[str, str],
        unattended: bool = False,
        timeout: float = 20,
        name: str | None = None,
    ) -> None:
        self.destination = SshDestination.parse(address)
        self.environ = dict(environ)
        self.unattended, self.timeout = unattended, timeout
        self.name = name or str(self.destination)
        self._login_command = f"gpuce host login {name or SCHEME + self.name}"
        self._refusal: str | None = None
        self._master: str | None = None
        self._passed_over: set[str] = set()
        self._users_master: str | None = None

    def command(self, remote: str) -> list[str]:
        """The whole command line, to be run with `environ`. It logs in first if it must."""
        with self._local_faults():
            settings = self._settings()
            self._master = self._find_master(settings, by_hand=False)
        return self._through(self._master, settings, remote)

    def run(
        self, remote: str, input: bytes = b"", timeout: float = 300
    ) -> subprocess.CompletedProcess[bytes]:
        """The status is the remote command's, and the output may begin with a banner."""
        while True:
            command = self.command(remote)
            with self._local_faults():
                done = subprocess.run(
                    command, input=input, capture_output=True, env=self.environ, timeout=timeout
                )
            if done.returncode != SSH_FAILED:
                return done
            if not self.has_another_way(done.stderr):
                raise self.loss(done.stderr)

    def log_in(self) -> None:
        """Prompts if need be, and leaves a master that unattended commands then use."""
        with self._local_faults():
            settings = self._settings()
            self._passed_over.clear()
            while True:
                self._master = self._find_master(settings, by_hand=True)
                if self._carries_commands(self._master, settings):
                    break
                if self._master != self._users_master:
                    self._tell_master(self._master, "stop")
                self._passed_over.add(self._master)
            self._passed_over.clear()
            self._files(settings).lift_refusal()
            self._refusal = None

    def log_out(self) -> None:
        """Ends gpuce's own masters, and forgets a refusal."""
        with self._local_faults():
            files = self._files(self._settings())
            files.lift_refusal()
            for master in filter(is_listening, files.sockets()):
                self._tell_master(master, "exit")

    def refusal(self) -> str | None:
        """Why unattended logins have stopped, if they have."""
        with self._local_faults():
            return self._files(self._settings()).refusal()

    def has_another_way(self, complaints: bytes) -> bool:
        """After a `command` has failed: whether it never started because its master was full."""
        if self._master is None or b"Session open refused by peer" not in complaints:
            return False
        self._passed_over.add(self._master)
        return True

    def silence(self, seconds: float) -> Unreachable:
        """The error for a `command` that hangs. Ours end when their link is cut, but the user's master may never."""
        if self._master is not None and self._master == self._users_master:
            self._passed_over.add(self._master)
        return Unreachable(f"{self.name} has not answered for {seconds:g} s")

    def loss(self, complaints: bytes) -> Unreachable:
        words = failures.last_words(complaints)
        return Unreachable(f"the connection to {self.name} was lost" + f" ({words})" * bool(words))

    def _find_master(self, settings: dict[str, str], by_hand: bool) -> str:
        files = self._files(settings)
        self._users_master = settings.get("controlpath")
        own = [path for path in files.sockets() if path not in self._passed_over]
        for path in *own, self._users_master:
            if path is not None and path not in self._passed_over and is_listening(path):
                return path
        try:
            if not own:
                raise Unreachable(f"{self.name} takes no more commands at once; end some, and try again")
            with files.lock(self._login_seconds) as is_ours:
                if not is_listening(own[0]):
                    if not is_ours:
                        raise Unreachable(f"another gpuce is still logging in to {self.name}")
                    self._log_in(own[0], settings, files, by_hand)
        except Unreachable:
            self._passed_over.clear()  # They may do better the next time.
            raise
        return own[0]

    def _log_in(self, master: str, settings: dict[str, str], files: LoginFiles, by_hand: bool) -> None:
        prompts = (by_hand or not self.unattended) and _can_prompt(self.environ)
        refusal = self._refusal or (files.refusal() if self.unattended else None)
        if refusal is not None and not by_hand:
            raise LoginRefused(refusal or f"{self.name} refused a login; run `{self._login_command}`")
        with suppress(FileNotFoundError):
            os.unlink(master)  # Its master was killed.
        environ, seconds = dict(self.environ), math.ceil(self.timeout)
        options = ["-M", "-N", "-f", "-S", _escaped(master), "-o", f"ConnectTimeout={seconds}"]
        if settings.get("stricthostkeychecking") in ("false", "no"):
            options += ["-o", "StrictHostKeyChecking=accept-new"]
        if is_indirect := "proxyjump" in settings or "proxycommand" in settings:
            options.append("-v")  # Without it, a master that is to persist discards what a jump host says.
        if prompts:
            # Such a login is dear, so it is kept longer, and bears more silence.
            options += ["-o", "ControlPersist=12h", "-o", "ServerAliveInterval=15"]
        else:
            options += ["-o", "ControlPersist=10m", "-o", f"ServerAliveInterval={math.ceil(seconds / 3)}"]
            options += ["-o", "BatchMode=yes"]
            if "proxyjump" in settings:
                options += ["-F", files.settings_without_prompts(seconds)]
            if is_indirect:
                # Before OpenSSH 8.4 it takes a display to make ssh use that program.
                environ = {"DISPLAY": ":", **environ, "SSH_ASKPASS_REQUIRE": "force"}
                environ["SSH_ASKPASS"] = files.askpass()
        command = self._ssh(settings, *options, "-o", "ServerAliveCountMax=3")
        if prompts and is_indirect:
            # The ssh for a jump host stays in our process group, and must outlast a Ctrl-C that is meant for us.
            command = ["/bin/sh", "-c", 'trap "" INT QUIT TSTP; exec "$@"', "sh", *command]
        status, complaints = self._await_login(command, environ, prompts)
        if status == 0:
            files.lift_refusal()
            return
        failure = failures.login_failure(complaints, self.name, self._login_command)
        # A note can be lifted by another process. Without one, this object has to remember.
        if isinstance(failure, LoginRefused) and not (self.unattended and files.note_refusal(str(failure))):
            self._refusal = str(failure)
        raise failure

    def _await_login(self, command: list[str], environ: dict[str, str], prompts: bool) -> tuple[int, bytes]:
        """The master may keep ssh's standard error open, so only ssh's exit says that the login is over."""
        deadline = math.inf if prompts else time.monotonic() + self._login_seconds
        complaints, unshown = b"", b""
        ssh = subprocess.Popen(
            command,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=PIPE,
            env=environ,
            cwd="/",
            start_new_session=not prompts,
        )
        with ssh, Selector() as selector:
            assert ssh.stderr is not None
            selector.register(ssh.stderr, selectors.EVENT_READ)
            try:
                while time.monotonic() < deadline:
                    status = ssh.poll()
                    if selector.select(0.02 if status is None else 0):
                        if not (data := os.read(ssh.stderr.fileno(), _MOST_COMPLAINTS)):
                            return ssh.wait(), complaints
                        complaints = (complaints + data)[-_MOST_COMPLAINTS:]
                        unshown = _show(unshown + data) if prompts else b""
                    elif status is not None:
                        return status, complaints
                os.killpg(ssh.pid, signal.SIGKILL)
                raise Unreachable(f"{self.name} has not answered for {self._login_seconds:g} s")
            finally:
                ssh.terminate()

    def _carries_commands(self, master: str, settings: dict[str, str]) -> bool:
        """A master whose link is cut still says that it runs."""
        command, seconds = self._through(master, settings, "exit"), self._login_seconds
        try:
            done = subprocess.run(
                command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=self.environ, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return False
        return done.returncode != SSH_FAILED

    def _tell_master(self, master: str, order: str) -> None:
        command = ["ssh", "-S", _escaped(master), "-O", order, *self.destination.arguments]
        subprocess.run(command, stdin=DEVNULL, capture_output=True, env=self.environ, timeout=self.timeout)

    def _through(self, master: str, settings: dict[str, str], remote: str) -> list[str]:
        # If the master has gone, ssh would log in by itself. This proxy fails first.
        options = "-S", _escaped(master), "-o", "ControlMaster=no", "-o", "ProxyCommand=false"
        return [*self._ssh(settings, *options), remote]

    def _ssh(self, settings: dict[str, str], *options: str) -> list[str]:
        overrides = [f"-o{key}={value}" for key, value in _OVERRIDES.items() if key in settings]
        return ["ssh", "-T", *overrides, *options, *self.destination.arguments]

    def _settings(self) -> dict[str, str]:
        """What the user's files come to for this destination. They may have been edited since the last time."""
        command = ["ssh", "-G", *self.destination.arguments]
        done = subprocess.run(
            command, stdin=DEVNULL, capture_output=True, env=self.environ, timeout=self._login_seconds
        )
        if done.returncode:
            raise Unreachable(
                f"ssh cannot use its settings for {self.name}: {failures.last_words(done.stderr)}"
            )
        pairs = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
        return {key: value for key, _, value in pairs if value != "none" or key == "sessiontype"}

    def _files(self, settings: dict[str, str]) -> LoginFiles:
        return LoginFiles(repr([self.destination.host, *map(settings.get, _IDENTITY)]), self.environ)

    @property
    def _login_seconds(self) -> float:
        return self.timeout + LEAST_SECONDS_TO_START

    @contextmanager
    def _local_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and error.filename == "ssh":
                raise Unreachable("there is no `ssh` on the PATH; install OpenSSH's client") from None
            raise Unreachable(f"cannot run ssh for {self.name}: {error}") from None
        except subprocess.TimeoutExpired as late:
            raise self.silence(late.timeout) from None


def _can_prompt(environ: Mapping[str, str]) -> bool:
    """With nobody to ask, ssh would send empty passwords."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        has_screen = any(map(environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
        return "SSH_ASKPASS" in environ and (has_screen or environ.get("SSH_ASKPASS_REQUIRE") == "force")
    return True


def _show(said: bytes) -> bytes:
    """Passes on the host's banner and instructions, and returns the line that is not whole yet."""
    *lines, rest = said.split(b"\n")
    for line in lines:
        if not failures.is_chatter(text := line.decode(errors="replace").rstrip("\r")):
            print(plain(text), file=sys.stderr, flush=True)
    return rest


def _escaped(path: str) -> str:
    return path.replace("%", "%%")
