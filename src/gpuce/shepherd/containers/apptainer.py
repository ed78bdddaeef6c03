"""Apptainer. Its `--nv` and `--rocm` are never used, since they show the container every card."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuce.shepherd.containers.runtime import ANSWERS, ContainerPlan, Mount, Runtime, is_path, mount_options

_VARIABLE_PREFIXES = "APPTAINERENV_", "SINGULARITYENV_"
# The same options as variables, which a site's module may set for everyone.
_EVERY_CARD = {
    f"{tool}_{option}" for tool in ("APPTAINER", "SINGULARITY") for option in ("NV", "NVCCLI", "ROCM")
}
# An image that was built without a runscript gets one that ignores its arguments and succeeds.
_RUNSCRIPT_OR_COMMAND = """
set -- /.singularity.d/runscript "$@"
if [ ! -x "$1" ] || (while read -r line; do
    case $line in *"There is no runscript defined"*) exit 0; esac
done <"$1"; exit 1); then shift; fi
[ $# -gt 0 ] || { echo "gpuce: the image has no runscript; give a command" >&2; exit 127; }
exec "$@"
"""


class Apptainer(Runtime):
    name = "apptainer"
    library_folders = ("/.singularity.d/libs",)
    failure_status = 255

    def runs(self, image: str) -> bool:
        return True

    def command(self, plan: ContainerPlan) -> tuple[list[str], dict[str, str]]:
        # With --contain, /dev is bare, and /tmp and the home folder are in the --workdir.
        options = ["--contain", f"--workdir={plan.scratch}", "--cleanenv", "--no-eval", f"--pwd={plan.cwd}"]
        options += mount_options([*plan.mounts, *(Mount(node, node) for node in plan.nodes)])
        image = _reference(plan)
        if plan.entrypoint is not None:
            verb, entry = "exec", [plan.entrypoint] * bool(plan.entrypoint)
        elif image.startswith("docker://"):
            verb, entry = "run", []
        else:
            verb, entry = "exec", ["/bin/sh", "-c", _RUNSCRIPT_OR_COMMAND, "gpuce"]
        environ = {
            name: value
            for name, value in self.environ.items()
            if not name.startswith(_VARIABLE_PREFIXES) and name not in _EVERY_CARD
        }
        environ.update({_VARIABLE_PREFIXES[0] + name: value for name, value in plan.variables.items()})
        return [
            *self.program,
            "--quiet",
            verb,
            *options,
            *self.run_options,
            "--",
            image,
            *entry,
            *plan.command,
        ], environ

    def beside(
        self, plan: ContainerPlan, words: list[str], variables: Mapping[str, str], terminal: bool
    ) -> tuple[list[str], dict[str, str]]:
        # Only an instance can be joined. But all that a container can write is in the folders that it is given.
        return self.command(
            plan._replace(entrypoint="", command=words, variables={**plan.variables, **variables})
        )

    def explain(self, plan: ContainerPlan) -> str | None:
        # It makes folders there once it has the image.
        if any(f"/{name}" != ANSWERS for name in os.listdir(plan.scratch)):
            return None
        return f"apptainer cannot open or fetch the image {plan.image}; check the name, and the job's standard error"


def _reference(plan: ContainerPlan) -> str:
    """A bare name is a registry's, as it is for the other runtimes."""
    known = is_path(plan.image) or "://" in plan.image or os.path.exists(os.path.join(plan.cwd, plan.image))
    return (
        plan.image
        if known or plan.image.startswith(("docker-", "oci-archive:"))
        else f"docker://{plan.image}"
    )
