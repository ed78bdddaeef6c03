"""What Docker and Podman share: nearly all of their command line."""

from __future__ import annotations

import shlex
import time
from abc import abstractmethod
from collections.abc import Mapping

from gpuce.model.attempt import CgroupLimits
from gpuce.shepherd.containers.keeper import shell_for
from gpuce.shepherd.containers.runtime import ContainerPlan, Runtime, is_path, mount_options

_DEFAULTS = {
    # As without a container. A program that is PID 1 would also ignore SIGTERM.
    "--pid": "host",
    "--ipc": "host",
    "--network": "host",
    # The job's logs hold the output already.
    "--log-driver": "none",
    # The shepherd gives the grace, so a removal need not.
    "--stop-timeout": "0",
}
_SYNONYMS = {"--net": "--network", "-u": "--user"}
# A line of an --env-file must fit in 64 KiB.
_LONGEST_LINE = 16_000
# Seconds between tries at a container that is still being made or removed.
PAUSES = 0.1, 0.5, 2, 5, 10
# Before a visitor's `exec`. The image may still be on its way.
_AWAIT_START = """
until [ "$({engine} container inspect --format='{{{{.State.Running}}}}' {name})" = true ]; do
    sleep 0.5
done </dev/null 2>/dev/null
"""
_CLEAR_AT_END = """
(trap '' HUP; first=/proc/$({engine} container inspect --format='{{{{.State.Pid}}}}' {name})
while [ -d $first ] && [ -d /proc/$$ ]; do sleep 0.2; done
[ -d $first ] || {engine} rm --force --volumes {name}) </dev/null >/dev/null 2>&1 &
"""


class Engine(Runtime):
    # The folders that loaders always search: Debian's and Ubuntu's, and Red Hat's.
    library_folders = ("/usr/lib", "/usr/lib64")
    failure_status = 125
    # Whether a container whose program has ended is kept, and its `run` held up, while an `exec` is open.
    waits_for_visitors = False

    @abstractmethod
    def own_options(self) -> list[str]:
        """Each as `--name=value`. They make the files that the container writes the user's."""

    def limit_options(self, limits: CgroupLimits) -> list[str]:
        options = [f"--cpu-shares={min(limits['cpus'], 1000) * 256}"]
        if memory := limits["memory"]:
            options += [f"--memory={memory}", f"--memory-swap={memory}"]
        return options

    def is_overridden(self, option: str) -> bool:
        """Whether the settings give this option, in place of gpuce's."""
        return option in {_SYNONYMS.get(name := word.partition("=")[0], name) for word in self.run_options}

    def runs(self, image: str) -> bool:
        return not is_path(image) and "://" not in reference(image)

    def shell_to_keep(self, plan: ContainerPlan) -> list[str] | None:
        def has_entry_point() -> bool:
            field = "--format={{json .Config.Entrypoint}}"
            return self.ask("image", "inspect", field, "--", reference(plan.image))[1] not in ("null", "[]")

        return None if self.is_overridden("--entrypoint") else shell_for(plan, has_entry_point)

    def command(self, plan: ContainerPlan) -> tuple[list[str], dict[str, str]]:
        defaults = [*map("=".join, _DEFAULTS.items()), *self.own_options()]
        options = [option for option in defaults if not self.is_overridden(option.partition("=")[0])]
        # A container that is relabelled or confined by SELinux could use neither its folder nor its devices.
        options += ["--security-opt=label=disable", f"--workdir={plan.cwd}", *mount_options(plan.mounts)]
        options += [f"--device={device}" for device in plan.nodes + plan.cdi]
        options += self.limit_options(plan.limits) if plan.limits else []
        if plan.entrypoint is not None:
            options.append(f"--entrypoint={plan.entrypoint}")
        options += ["--interactive"] * plan.input + ["--tty"] * plan.terminal

        # Values may be secrets, so they stay off the command line. In the client's own environment, a PATH or
        # a HOME would steer the client, so only those go there that a line of a file cannot hold.
        lines = {name: f"{name}={value}" for name, value in plan.variables.items()}
        awkward = [
            name for name, line in lines.items() if not line.isprintable() or len(line) > _LONGEST_LINE
        ]
        with open(f"{plan.scratch}/variables", "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for name, line in lines.items() if name not in awkward)
        options += [f"--env-file={file.name}", *(f"--env={name}" for name in awkward)]

        command = [*self.program, "run", "--rm", f"--name={plan.name}", *options, *self.run_options]
        environ = {**self.environ, **{name: plan.variables[name] for name in awkward}}
        return [*command, "--", reference(plan.image), *plan.command], environ

    def beside(
        self, plan: ContainerPlan, words: list[str], variables: Mapping[str, str], terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        options = ["--interactive", *["--tty"] * terminal]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        script = _AWAIT_START + _CLEAR_AT_END * self.waits_for_visitors + 'exec "$@"'
        script = script.format(engine=shlex.join(self.program), name=shlex.quote(plan.name))
        entering = [*self.program, "exec", *options, plan.name, *words]
        return ["/bin/sh", "-c", script, "gpuce", *entering], self.environ

    def explain(self, plan: ContainerPlan) -> str | None:
        works, complaint = self.ask("version")
        if not works:
            said = complaint.splitlines()[-1] if complaint else "it gives no reason"
            return f"{self.name} does not work for this user; mend it, or use another --runtime: {said}"
        if not self.ask("image", "inspect", "--", reference(plan.image))[0]:
            return (
                f"{self.name} has no image {plan.image}, and could not pull it; "
                f"check the name, or fetch it with `{self.name} pull`"
            )
        return None

    def remove(self, name: str, image: str) -> str | None:
        # It may be removing the container already, and then refuses to do so twice.
        for pause in PAUSES:
            removed, complaint = self.ask("rm", "--force", "--volumes", name)
            if removed or not self.ask("container", "inspect", name)[0]:
                return None
            time.sleep(pause)
        return f"its container is still there; run `{self.name} rm --force {name}`: {complaint}"


def reference(image: str) -> str:
    return image.removeprefix("docker://")
