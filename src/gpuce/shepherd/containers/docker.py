"""Docker."""

from __future__ import annotations

import os
import time

from gpuce.shepherd.containers.engine import PAUSES, Engine, reference
from gpuce.shepherd.containers.runtime import ContainerPlan, Mount

# Not under /home, where it could hide something of the image's, or fall inside one of the job's mounts.
_HOME = "/gpuce-home"


class Docker(Engine):
    name = "docker"

    def own_options(self) -> list[str]:
        return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

    def command(self, plan: ContainerPlan) -> tuple[list[str], dict[str, str]]:
        # Docker gives a uid that the image does not know HOME=/, where no cache can be written.
        if os.getuid() and not self.is_overridden("--user") and "HOME" not in plan.variables:
            plan = _with_home(plan)
        return super().command(plan)

    def takes_cdi(self) -> bool:
        # Before release 25 there is no such field, and until 28.2 it is empty by default.
        answered, folders = self.ask("info", "--format", "{{range .CDISpecDirs}}{{.}}{{end}}")
        return answered and bool(folders)

    def ran_out_of_memory(self, plan: ContainerPlan, since: float) -> bool:
        # The container has been removed by now, but the daemon remembers its events.
        period = f"--since={since:.0f}", f"--until={time.time():.6f}"
        answered, events = self.ask(
            "events", *period, "--filter=event=oom", f"--filter=container={plan.name}"
        )
        return answered and bool(events)

    def remove(self, name: str, image: str) -> str | None:
        # The daemon goes on creating a container whose client was killed. Until it is done, only the name shows it.
        take_name = "create", "--pull=never", f"--name={name}", "--", reference(image), "true"
        for pause in PAUSES:
            if self.ask("container", "inspect", name)[0] or "already in use" not in self.ask(*take_name)[1]:
                break
            time.sleep(pause)
        return super().remove(name, image)


def _with_home(plan: ContainerPlan) -> ContainerPlan:
    """An empty home that goes with the container, unless the job mounts one there itself."""
    plan = plan._replace(variables={**plan.variables, "HOME": _HOME})
    destinations = [mount.destination for mount in plan.mounts]
    if _HOME in destinations:
        return plan
    os.mkdir(plan.scratch + _HOME)
    for destination in destinations:
        if destination.startswith(f"{_HOME}/"):
            # Left to Docker's daemon, the folders that lead to a mount would be root's.
            os.makedirs(plan.scratch + os.path.dirname(destination), exist_ok=True)
    return plan._replace(mounts=[Mount(plan.scratch + _HOME, _HOME), *plan.mounts])
