"""A system daemon, run by root, and real Unix users for it."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil

from gpuce.testing.driver import Driver, eventually
from tests.support import needs

# Accounts that every Debian system has, each with a group of its own.
USERS = {"daemon": 1, "bin": 2, "sys": 3}


class System:
    """`prefix` enters a lab as root. `root` is root's driver, whose settings are the site's."""

    def __init__(self, folder, environ=None, prefix=()):
        needs.as_user(1)
        self.folder = folder
        self.state = folder / "system"
        self._prefix = list(prefix)
        self.root = self._driver("root", [], environ)
        self.daemon = None

    def user(self, name):
        return self._driver(name, needs.as_user(USERS[name]))

    def lab_user(self, lab):
        """alice, with the lab's own variables for her."""
        driver = self._driver("alice", [])
        driver.prefix = lab.user
        return driver

    def start(self):
        with open(self.folder / "system.log", "a") as log:
            self.daemon = self.root.start(
                "daemon", "system", stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        eventually(self.root.daemon_pid, "the system daemon")

    def stop(self, signal="TERM"):
        self.root.execute("sh", "-c", f"kill -{signal} {self.root.daemon_pid()}")
        self.daemon.wait()

    def close(self):
        if self.daemon.poll() is not None:
            self.start()
        if ids := [job["id"] for job in self.root.json("ls", "--all") if not job["ended_at"]]:
            self.root("cancel", *ids, status=None)
            self.root.execute("timeout", 60, sys.executable, "-m", "gpuce", "wait", *ids, status=None)
        self.stop()
        print((self.folder / "system.log").read_text())

    def processes(self, *facts):
        """Each has these facts in its `info`, since it may have gone by the time that it is asked."""
        everything = psutil.process_iter(["environ", *facts])
        return [
            one for one in everything if (one.info["environ"] or {}).get("GPUCE_SYSTEM") == str(self.state)
        ]

    def cgroups(self):
        """Those of its shepherds, which a daemon that is stopped leaves for the next one to remove."""
        found = set()
        for process in self.processes():
            with contextlib.suppress(OSError):
                found.update(file.parent for file in cgroup_files(process.pid, "cgroup.procs"))
        return [folder for folder in found if folder.name.startswith("gpuce-")]

    def _driver(self, name, become, environ=None):
        own = self.folder / name
        own.mkdir()
        own.chmod(0o755 if name == "root" else 0o777)
        driver = Driver(own, {"GPUCE_SYSTEM": str(self.state), **(environ or {})}, self._prefix + become)
        del driver.environ["GPUCE_HOME"]
        return driver


def cgroup_files(pid, pattern):
    """Those of a process's cgroups, of either version."""
    files = []
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        files += Path("/sys/fs/cgroup", controllers.removeprefix("name="), path.lstrip("/")).glob(pattern)
    return [file for file in files if file.stat().st_mode & 0o400]


@contextlib.contextmanager
def running(folder, settings="", environ=None, prefix=()):
    system = System(folder, environ, prefix)
    system.root.configure(settings)
    system.start()
    try:
        yield system
    finally:
        cgroups = system.cgroups()
        try:
            system.close()
            eventually(lambda: not system.processes(), "the system daemon's processes to end", timeout=30)
        finally:
            for process in system.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for cgroup in cgroups:
                with contextlib.suppress(OSError):
                    cgroup.rmdir()


@contextlib.contextmanager
def small_disk(folder, inodes=100_000):
    """The prefix that enters a mount namespace in which the system's state folder has 96 MiB."""
    needs.as_user(1)
    (folder / "system").mkdir()
    script = f"mount -t tmpfs -o size=96m,nr_inodes={inodes},mode=711 tmpfs {folder}/system; echo; read _"
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        yield "sh", "-c", f'exec nsenter --target={holder.pid} --mount env -C "$PWD" "$@"', "-"
