"""A laptop with no GPU, and hosts that it reaches by `ssh`: stand-ins, or the real ones of tests/lab/ssh.sh.

Both kinds have the same shape. tests/hosts/conftest.py makes them, and tests/lab/README.md has an example.
"""

import ast
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import gpuce
from gpuce.testing.driver import Driver, eventually
from tests.support import lab
from tests.support.projects import GIT
from tests.support.standin import Standin

CARDS = 4
# From a host's home folder.
INSTALLED = ".local/share/gpuce"
LAUNCHER = f"{INSTALLED}/bin/gpuce"


class Account(Driver):
    """Somebody whose state and settings are in their usual places under `user_home`."""

    def __init__(self, user_home, folder, environ, prefix=()):
        self.user_home = user_home
        self.settings = user_home / ".config/gpuce/config.toml"
        self.settings.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        super().__init__(folder, environ, prefix)
        self.home = user_home / ".local/state/gpuce"
        self.environ |= {
            "HOME": str(user_home),
            "GPUCE_HOME": str(self.home),
            "GPUCE_CONFIG": str(self.settings),
        }

    def configure(self, settings):
        self.write(self.settings, settings)


class Host:
    """`there` runs commands on it as its user, with no ssh. `cards` are its stand-in GPUs."""

    def __init__(self, name, home, cards, there):
        self.name, self.home, self.cards, self.there = name, home, cards, there
        self.address = f"ssh://{name}"

    def running(self, *words):
        """Those of its user's processes that have all these words in their command."""
        return _processes(self._has, words)

    def kill(self, *words):
        """Kills what `running` finds, and says how many there were."""
        return len(kill(self.running(*words)))


class StandinHost(Host):
    def __init__(self, folder, library, cards):
        self.folder = folder
        (home := folder / "home").mkdir(parents=True)
        # Its Python is of the laptop's version, without the laptop's packages.
        (folder / "bin").mkdir()
        (folder / "bin/python3").symlink_to(os.path.realpath(sys.executable))
        standin = Standin(library, folder, cards)
        self._environ = {"HOME": str(home), "PATH": f"{folder}/bin:/usr/bin:/bin", **standin.environ}
        super().__init__(folder.name, home, standin, Account(home, home, self._environ))
        self.set(SHELL="/bin/bash", LANG="C.UTF-8", SSH_CLIENT="127.0.0.1 50000 22")
        for name in "calls", "received":
            (folder / name).touch()

    def set(self, **variables):
        """For later logins, such as SHELL or PATH."""
        self._environ |= variables
        self._replace("environ", "".join(f"{name}={value}\n" for name, value in self._environ.items()))

    def cut(self, closing=None, after=0):
        """The link falls silent once the host has received so many more bytes.

        With `closing`, ssh ends instead, with these words if they are text, and so does every new ssh.
        """
        words = closing if isinstance(closing, str) else f"Connection to {self.name} closed by remote host."
        limit = (self.folder / "received").stat().st_size + after
        self._replace("cut", f"{'closing' if closing else 'silent'} {limit} {words}")

    def mend(self):
        (self.folder / "cut").unlink(missing_ok=True)

    @property
    def received(self):
        """All that ssh has brought it."""
        return (self.folder / "received").read_bytes()

    @property
    def calls(self):
        """The arguments of each ssh that was meant for it."""
        return [ast.literal_eval(line) for line in (self.folder / "calls").read_text().split("\n")[:-1]]

    def _has(self, process):
        return process.environ().get("HOME") == str(self.home)

    def _replace(self, name, text):
        (draft := self.folder / f"{name}.new").write_text(text)
        draft.replace(self.folder / name)


class SshdHost(Host):
    def __init__(self, name, running, cards):
        self._lab = running
        self.folder = running.folder / name
        self.lab = lab.SlurmLab(self.folder) if name == "login" else lab.Lab(self.folder)
        home = self.folder / "home"
        there = Account(home, home, cards.environ, self.lab.user)
        there.program = [str(home / LAUNCHER)]
        super().__init__(name, home, cards, there)
        _give_to_alice(home / ".config")

    def cut(self):
        """The link falls silent. That of box1 also carries box2."""
        subprocess.run([self._lab.folder / "cut", self.name], check=True)

    def mend(self):
        subprocess.run([self._lab.folder / "mend", self.name], check=True)

    def _has(self, process):
        return _is_alices_in(self.folder, process)


class Hosts:
    """`laptop` is a `Driver` that works in an empty project. `hosts[NAME]` is a host."""

    def __init__(self, laptop):
        self.laptop = laptop
        self._hosts = {}

    def __getitem__(self, name):
        """A host that has no gpuce until something installs it."""
        if name not in self._hosts:
            self._hosts[name] = self._make(name)
        return self._hosts[name]

    def add(self, name, destination=None, **settings):
        """An installed host that is the laptop's target `name`, with these further keys in its table."""
        host = self.installed(destination or name)
        table = {"kind": "host", "server": host.address, **settings}
        lines = "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        self.laptop.configure(f"{self.laptop.settings.read_text()}\n[targets.{name}]\n{lines}")
        return host

    def connect(self, *names):
        """Returns once the laptop's daemon has heard from these targets.

        A command waits only some seconds for a host that is new or was out of reach, and then goes on without it.
        """
        for name in names:
            eventually(lambda name=name: not self.laptop("gpus", "--on", name, status=None).returncode, name)

    def on_laptop(self, *words):
        """As a host's `running`."""
        return _processes(self._has, words)


class StandinHosts(Hosts):
    """Any name is a host, from the moment that a test asks for it."""

    def __init__(self, folder, library):
        self._folder, self._library = folder, library
        for name in "hosts", "bin", "laptop":
            (folder / name).mkdir()
        script = lab.SCRIPTS / "ssh_standin.py"
        (folder / "bin/ssh").write_text(
            f'#!/bin/sh\nexec {sys.executable} -IS {script} {folder}/hosts "$@"\n'
        )
        (folder / "bin/ssh").chmod(0o755)
        environ = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "GPUCE_SYSFS": str(folder / "sys"), **GIT}
        super().__init__(Account(folder / "laptop", folder / "laptop/project", environ))

    def _make(self, name):
        return StandinHost(self._folder / "hosts" / name, self._library, CARDS)

    def installed(self, name):
        """A host whose gpuce is the checkout's own, which costs nothing. The laptop knows nothing of it."""
        host = self[name]
        if not (host.home / LAUNCHER).exists():
            (host.home / LAUNCHER).parent.mkdir(parents=True, exist_ok=True)
            host.there.write(LAUNCHER, f'#!/bin/sh\nexec {sys.executable} -P -m gpuce "$@"\n', 0o755)
        return host

    def close(self):
        """Ends every job and daemon, after which nothing may be left running on a host."""
        hosts = self._hosts.values()
        try:
            # The laptop would wait for its hosts to confirm a cancel, which a test may have made impossible.
            eventually(lambda: not kill(self.on_laptop()), "the laptop's processes to end")
            # An agent that is in a call would start its daemon again.
            eventually(lambda: not any(host.running("stdio") for host in hosts), "the agents to end")
            for host in hosts:
                host.there.close()
            eventually(lambda: all(map(_is_idle, hosts)), "the hosts to be idle", timeout=30)
        finally:
            for host in hosts:
                host.kill()

    def _has(self, process):
        return process.environ().get("HOME") == str(self.laptop.user_home) and process.pid != os.getpid()


class SshdHosts(Hosts):
    """box1, box2 behind it, and `login` if the lab has Slurm. Jobs on them all can write to `shared`."""

    def __init__(self, running, cards, library, installation):
        self.lab, self._installation = running, installation
        self.names = [name for name in ("box1", "box2", "login") if (running.folder / name).exists()]
        self.shared = Path(tempfile.mkdtemp(dir=cards))
        self.shared.chmod(0o777)
        home = running.folder / "home"
        self._kept = {path: path.read_bytes() for path in self._logins_files()}
        environ = {"GPUCE_SYSFS": str(home / "sys"), **GIT}
        super().__init__(Account(home, home / "project", environ, running.user))
        _give_to_alice(home)
        for name in self.names:
            (own := cards / name).mkdir(exist_ok=True)
            # Slurm's two nodes are this one machine, and would contend for the same cards. So it has no driver.
            if name != "login":
                (own / "lib").unlink(missing_ok=True)
                (own / "lib").symlink_to(library)
            self._hosts[name] = SshdHost(name, running, Standin(own / "lib", own, CARDS))

    def installed(self, name):
        """A host as `gpuce host add` leaves it. The laptop knows nothing of it.

        The files are hard links to those of later tests, so replace them and do not write to them.
        """
        host = self[name]
        if not self._installation.exists():
            settings = self.laptop.settings.read_text()
            self.laptop("host", "add", name)
            self.laptop.configure(settings)
            subprocess.run(["cp", "-al", host.home / INSTALLED, self._installation], check=True)
        elif not (host.home / INSTALLED).exists():
            host.there.execute("mkdir", "-p", os.path.dirname(INSTALLED))
            subprocess.run(["cp", "-al", self._installation, host.home / INSTALLED], check=True)
        return host

    def cut(self):
        """The laptop's own link."""
        subprocess.run([self.lab.folder / "cut", "laptop"], check=True)

    def mend(self):
        subprocess.run([self.lab.folder / "mend", "laptop"], check=True)

    def close(self):
        """Ends all that alice runs on any machine, and leaves the lab as it was."""
        if "login" in self.names:
            self["login"].lab.admin("scancel", "--user=alice", "--full", "--signal=KILL", check=False)
            self["login"].lab.admin("scancel", "--user=alice", check=False)
        eventually(lambda: not kill(self.on_laptop()), "the laptop's processes to end")
        eventually(lambda: not sum(host.kill() for host in self._hosts.values()), "the hosts to be idle")
        if "login" in self.names:
            eventually(lambda: not self["login"].lab.admin("squeue", "--noheader"), "Slurm to be idle")
        self.mend()
        for host in self._hosts.values():
            host.mend()
        for home in self._homes():
            subprocess.run(["find", home, "-mindepth", "1", "-delete"], check=True)
        for path, content in self._kept.items():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(0o600)
            path.write_bytes(content)
        _give_to_alice(*self._homes())

    def _make(self, name):
        raise KeyError(f"the lab has only {self.names}")

    def _has(self, process):
        return _is_alices_in(self.lab.folder, process)

    def _homes(self):
        return [self.lab.folder / name / "home" for name in (".", *self.names)]

    def _logins_files(self):
        return [path for home in self._homes() for path in home.rglob("*") if path.is_file()]


@contextlib.contextmanager
def sshd_lab(library, slurm):
    """Starts the lab, and gives a function that makes `SshdHosts` in it, for one test at a time."""
    cards = Path(tempfile.mkdtemp(prefix="gpuce-lab-", dir="/var/tmp"))
    cards.chmod(0o755)
    environ = f"LD_LIBRARY_PATH={cards}/%h/lib NVML_STANDIN_TABLE={cards}/%h/nvml-table.txt GPUCE_SYSFS={cards}/%h/sys"
    # So that a host has only the gpuce that was sent to it.
    hidden = [Path(gpuce.__file__).parent, *[sys.prefix] * (sys.prefix != sys.base_prefix)]
    variables = {"WITH_SLURM": str(int(slurm)), "HOST_ENV": environ, "HIDE": " ".join(map(str, hidden))}
    try:
        with lab.running("ssh", **variables) as running:
            yield lambda: SshdHosts(running, cards, library, cards / "installation")
    finally:
        shutil.rmtree(cards, ignore_errors=True)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return processes


def _is_idle(host):
    """A daemon that an agent has started as its last act may come up only after the host was closed."""
    if host.running("gpuce", "daemon"):
        host.there("daemon", "stop", status=None)
    return not host.running()


def _processes(wanted, words):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            # One that has ended has no command.
            if wanted(process) and (command := " ".join(process.cmdline())):
                found += [process] * all(word in command for word in words)
    return found


def _is_alices_in(machine, process):
    inside = os.readlink(f"/proc/{process.pid}/ns/pid") == (machine / "init.ns").read_text().strip()
    return inside and process.uids().real == lab.ALICE


def _give_to_alice(*folders):
    subprocess.run(["chown", "-hR", f"{lab.ALICE}:{lab.ALICE}", *folders], check=True)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)
