"""Docker."""

from __future__ import annotations

import os
import time

from gpuce.shepherd.containers.engine import PAUSES, Engine, reference


class Docker(Engine):
    name = "docker"

    def own_options(self) -> list[str]:
        return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

    def takes_cdi(self) -> bool:
        # Before release 25 there is no such field, and until 28.2 it is empty by default.
        answered, folders = self.ask("info", "--format", "{{range .CDISpecDirs}}{{.}}{{end}}")
        return answered and bool(folders)

    def remove(self, name: str, image: str) -> str | None:
        # The daemon goes on creating a container whose client was killed. Until it is done, only the name shows it.
        take_name = "create", "--pull=never", f"--name={name}", "--", reference(image), "true"
        for pause in PAUSES:
            if self.ask("container", "inspect", name)[0] or "already in use" not in self.ask(*take_name)[1]:
                break
            time.sleep(pause)
        return super().remove(name, image)
