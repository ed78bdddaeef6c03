"""Docker."""

from __future__ import annotations

import os

from gpuce.shepherd.containers.engine import Engine


class Docker(Engine):
    name = "docker"

    def own_options(self) -> list[str]:
        return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

    def takes_cdi(self) -> bool:
        # Before release 25 there is no such field, and until 28.2 it is empty by default.
        answered, folders = self.ask("info", "--format", "{{range .CDISpecDirs}}{{.}}{{end}}")
        return answered and bool(folders)
