"""Running commands on a host with the user's own ssh and its settings.

Logging in and running are kept apart. A login leaves a *master*, and only `_log_in` makes one. Commands go through
a master or fail, so none of them can prompt, or count towards the locking of an account.
"""

from __future__ import annotations

import math
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from subprocess import DEVNULL

from gpuce.connections.ssh import failures
from gpuce.connections.ssh.destination import SCHEME, SshDestination
from gpuce.connections.ssh.failures import SSH_FAILED, LoginRefused
from gpuce.connections.ssh.loginfiles import LoginFiles, is_listening
from gpuce.connections.ssh.prompting import can_prompt, log_in_quietly, log_in_with_prompts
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
_SLOW_SECONDS = 15
_CUT_MASTER_SECONDS = 65
_MASTER_FULL = b"Session open refused by peer"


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
        # Masters that have proved full or cut off.
        self._passed_over: set[str] = set()
        self._is_users_master = False

    def command(self, remote: str) -> list[str]:
        """The whole command line, to be run with `environ`. It logs in first if it must."""
        with self._local_faults():
            settings = self._settings()
            self._master = self._live_master(settings) or self._new_master(settings, by_hand=False)
            self._is_users_master = self._master == settings.get("controlpath")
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
            files = self._files(settings)
            self._passed_over.clear()
            while (master := self._live_master(settings)) and not self._carries_commands(master, settings):
                if master in files.sockets():
                    self._tell_master(master, "stop")
                self._passed_over.add(master)
            self._passed_over -= set(files.sockets())
            if master is None:
                self._new_master(settings, by_hand=True)
            files.lift_refusal()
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

    @property
    def seconds_to_start(self) -> float:
        """How long the last `command` may take to show a sign of life."""
        # A person waits for a master on a cut link to end, so that their next command works.
        least = _SLOW_SECONDS if self.unattended or self._is_users_master else _CUT_MASTER_SECONDS
        return max(self.timeout, least)

    def has_another_way(self, complaints: bytes | None) -> bool:
        """Whether to run the last `command` again, after these complaints, or after it never showed a sign of life.

        A master may be full. Ours end when their link is cut, but the user's may never.
        """
        is_masters_fault = self._is_users_master if complaints is None else _MASTER_FULL in complaints
        if self._master is not None and is_masters_fault:
            self._passed_over.add(self._master)
        return is_masters_fault

    def silence(self, seconds: float) -> Unreachable:
        return failures.out_of_reach(self.name, f"it has not answered for {seconds:g} s")

    def loss(self, complaints: bytes) -> Unreachable:
        words = failures.last_words(complaints)
        return failures.out_of_reach(self.name, "the connection was lost" + f" ({words})" * bool(words))

    def _live_master(self, settings: dict[str, str]) -> str | None:
        masters = *self._files(settings).sockets(), settings.get("controlpath")
        return next(
            (one for one in masters if one and one not in self._passed_over and is_listening(one)), None
        )

    def _new_master(self, settings: dict[str, str], by_hand: bool) -> str:
        files = self._files(settings)
        master = next((one for one in files.sockets() if one not in self._passed_over), None)
        try:
            if master is None:
                raise Unreachable(f"{self.name} takes no more commands at once; end some, and try again")
            with files.lock(self._login_seconds) as is_ours:
                if is_listening(master):
                    return master
                if not is_ours:
                    raise Unreachable(f"another gpuce is still logging in to {self.name}")
                self._log_in(master, settings, files, by_hand)
                return master
        except BaseException:
            self._passed_over.clear()  # They may do better the next time.
            raise

    def _log_in(self, master: str, settings: dict[str, str], files: LoginFiles, by_hand: bool) -> None:
        refusal = self._refusal or (files.refusal() if self.unattended else None)
        if refusal is not None and not by_hand:
            raise LoginRefused(refusal or f"{self.name} refused a login; run `{self._login_command}`")
        with suppress(FileNotFoundError):
            os.unlink(master)  # Its master was killed.
        status, complaints = self._start_master(master, settings, files, by_hand)
        if status == 0:
            files.lift_refusal()
            return
        failure = failures.login_failure(complaints, self.name, self._login_command)
        # A note can be lifted by another process. Without one, this object has to remember.
        if isinstance(failure, LoginRefused) and not (self.unattended and files.note_refusal(str(failure))):
            self._refusal = str(failure)
        raise failure

    def _start_master(
        self, master: str, settings: dict[str, str], files: LoginFiles, by_hand: bool
    ) -> tuple[int, bytes]:
        environ, seconds = self.environ, math.ceil(self.timeout)
        # Only -v shows how far a failed login came, and keeps what a jump host says from being discarded.
        options = ["-v", "-M", "-N", "-f", "-S", _escaped(master), "-oServerAliveCountMax=3"]
        options.append(f"-oConnectTimeout={seconds}")
        if settings.get("stricthostkeychecking") in ("false", "no"):
            options.append("-oStrictHostKeyChecking=accept-new")
        is_indirect = "proxyjump" in settings or "proxycommand" in settings
        if (by_hand or not self.unattended) and can_prompt(environ):
            # Such a login may be dear, so it is kept longer, and bears more silence.
            options += ["-oControlPersist=12h", "-oServerAliveInterval=15", *["-oBatchMode=no"] * by_hand]
            return log_in_with_prompts(self._ssh(settings, *options), environ, is_indirect)
        options += [
            "-oBatchMode=yes",
            "-oControlPersist=10m",
            f"-oServerAliveInterval={math.ceil(seconds / 3)}",
        ]
        if "proxyjump" in settings:
            options += ["-F", files.settings_without_prompts(seconds)]
        if is_indirect:
            # Before OpenSSH 8.4 it takes a display to make ssh use that program.
            environ = {
                "DISPLAY": ":",
                **environ,
                "SSH_ASKPASS_REQUIRE": "force",
                "SSH_ASKPASS": files.askpass(),
            }
        return log_in_quietly(self._ssh(settings, *options), environ, self._login_seconds)

    def _carries_commands(self, master: str, settings: dict[str, str]) -> bool:
        """A master whose link is cut still says that it runs."""
        command, seconds = self._through(master, settings, "exit"), max(self.timeout, _SLOW_SECONDS)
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
        # Of two values for a setting, ssh takes the first.
        return ["ssh", "-T", *options, *overrides, *self.destination.arguments]

    def _settings(self) -> dict[str, str]:
        """What the user's files come to for this destination. They may have been edited since the last time."""
        command = ["ssh", "-G", *self.destination.arguments]
        done = subprocess.run(
            command, stdin=DEVNULL, capture_output=True, env=self.environ, timeout=self._login_seconds
        )
        if done.returncode:
            # Its last line only counts the faults.
            fault = failures.last_words(done.stderr.partition(b"\n")[0])
            raise Unreachable(f"ssh cannot use its settings for {self.name}: {fault}")
        pairs = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
        return {key: value for key, _, value in pairs if value != "none" or key == "sessiontype"}

    def _files(self, settings: dict[str, str]) -> LoginFiles:
        return LoginFiles(repr([self.destination.host, *map(settings.get, _IDENTITY)]), self.environ)

    @property
    def _login_seconds(self) -> float:
        return self.timeout + _SLOW_SECONDS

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


def _escaped(path: str) -> str:
    return path.replace("%", "%%")
