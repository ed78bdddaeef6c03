"""Apptainer. Its `--nv` and `--rocm` are never used, since they show the container every card."""

from __future__ import annotations

import os

from gpuce.shepherd.containers.runtime import Mount, Plan, Runtime, is_path, mount_options

_VARIABLE_PREFIXES = "APPTAINERENV_", "SINGULARITYENV_"


class Apptainer(Runtime):
    name = "apptainer"
    library_folders = ("/.singularity.d/libs",)
    failure_status = 255

    def runs(self, image: str) -> bool:
        return True

    def command(self, plan: Plan) -> tuple[list[str], dict[str, str]]:
        # With --contain, /dev is bare, and /tmp and the home folder are in the --workdir.
        options = ["--contain", f"--workdir={plan.scratch}", "--cleanenv", "--no-eval", f"--pwd={plan.cwd}"]
        options += mount_options([*plan.mounts, *(Mount(node, node) for node in plan.nodes)])
        verb, entrypoint = ("run", []) if plan.entrypoint is None else ("exec", [plan.entrypoint])
        arguments = [_reference(plan), *filter(None, entrypoint), *plan.command]
        environ = {
            name: value for name, value in self.environ.items() if not name.startswith(_VARIABLE_PREFIXES)
        }
        environ.update({_VARIABLE_PREFIXES[0] + name: value for name, value in plan.variables.items()})
        return [*self.program, "--quiet", verb, *options, *self.run_options, "--", *arguments], environ

    def explain(self, plan: Plan) -> str | None:
        # It makes folders there once it has the image.
        if os.listdir(plan.scratch):
            return None
        return f"apptainer cannot open or fetch the image {plan.image}; check it with `apptainer run`"


def _reference(plan: Plan) -> str:
    """A bare name is a registry's, as it is for the other runtimes."""
    known = is_path(plan.image) or "://" in plan.image or os.path.exists(os.path.join(plan.cwd, plan.image))
    return (
        plan.image
        if known or plan.image.startswith(("docker-", "oci-archive:"))
        else f"docker://{plan.image}"
    )
