"""A project and a host's folders, joined with no process between them."""

import os
import threading
from pathlib import Path

from gpuce.agent import written
from gpuce.agent.copies import Copies
from gpuce.connections.travel import choosing
from gpuce.connections.travel.fetching import Destination, fetch
from gpuce.connections.travel.sending import make_copy
from gpuce.model.errors import Unreachable
from gpuce.workspace.freezing import freeze
from gpuce.workspace.layout import Workspace
from gpuce.workspace.listing import ProjectFiles
from gpuce.workspace.manifest import as_manifest, read_note


def write(folder, files):
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes().decode(errors="replace")
        for path in Path(folder).rglob("*")
        if path.is_file() and not path.is_symlink() and ".git" not in path.relative_to(folder).parts[:1]
    }


class NearHost:
    """It stands for a connection. `calls` has each call's name and the bytes of files in it or its answer."""

    def __init__(self, home, **setup):
        home.mkdir(exist_ok=True)
        self.home, self.calls, self.cut_after = home, [], None
        self.environ = {"GPUCE_HOME": str(home.parent / "laptop-state"), "PATH": os.environ["PATH"]}
        self.setup = {"setup": [], "folders": {}, "workdir": None, **setup}
        self.work = home / "state/work"

    @property
    def copies(self):
        return Copies(self.setup, {"HOME": str(self.home), "GPUCE_HOME": str(self.home / "state")})

    def call(self, row, params):
        if self.cut_after is not None and len(self.calls) >= self.cut_after:
            raise Unreachable("cut")
        result = getattr(self, row.name)(params)
        self.calls.append((row.name, len(params.get("data") or (result or {}).get("data", b""))))
        return result

    def store_contents(self, params):
        self.copies.store(params)

    def make_copy(self, params):
        return self.copies.make(params)

    def list_written(self, params):
        return written.page_of(self.copies.find(params["copy"]), params["after"])

    def read_written(self, params):
        return written.read(self.copies.find(params["copy"]), params["pieces"])


class Frozen:
    """A submission of a project."""

    def __init__(self, project):
        self.project, self.tag = project, os.urandom(6).hex()
        self.workspace = Workspace(str(project), str(project.parent / "frozen" / self.tag))
        freeze(ProjectFiles(str(project), "/nowhere", os.environ), self.workspace)
        self.manifest = as_manifest(read_note(self.workspace.note("manifest.json")))
        self.warnings = []

    def send(self, host, named=(), send=()):
        """Returns the copy there."""
        luggage = choosing.of_project(
            str(self.project), self.manifest, named, host.setup["folders"], send, self.workspace.copy
        )
        make_copy(host, self.tag, luggage)
        self.warnings = luggage.warnings
        return Path(host.copies.find(self.tag).copy)

    def fetch(self, host, folder=None, is_last=False):
        destination = Destination(str(folder)) if folder else Destination(str(self.project), self.manifest)
        return fetch(host, self.tag, destination, f"{self.workspace.folder}/{host.home.name}", 7, is_last)


def at_once(*actions):
    """Returns their results."""
    start, results = threading.Barrier(len(actions)), []
    threads = [
        threading.Thread(target=lambda one=one: (start.wait(), results.append(one()))) for one in actions
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == len(actions)
    return results
