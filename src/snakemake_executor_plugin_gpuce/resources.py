"""A rule's resources as gpuce's job options."""

from collections.abc import Mapping
from typing import Any

import gpuce

PREFIX = "gpuce_"
# With these a job would run in another folder than the one in which Snakemake looks for its outputs.
_ELSEWHERE = "cwd", "snapshot", "input", "output"


def job_options(resources: Mapping[str, Any], threads: int) -> dict[str, Any]:
    """A resource named `gpuce_NAME` is the option NAME, and overrides what the standard ones say."""
    own = {name.removeprefix(PREFIX): value for name, value in resources.items() if name.startswith(PREFIX)}
    if "target" in own:
        own["on"] = own.pop("target")
    for name in own.keys() & _ELSEWHERE:
        raise gpuce.Refused(f"{PREFIX}{name}: Snakemake's jobs must run in its own folder")
    # As with Snakemake's Slurm plug-in, a model alone means one card.
    gpus = resources.get("gpu", 1 if resources.get("gpu_model") else 0)
    options = {"gpus": gpus, "cpus": threads or None, "snapshot": False}
    if gpus:
        options |= {"gpu_model": resources.get("gpu_model"), "gpu_vendor": resources.get("gpu_manufacturer")}
    # Snakemake derives `mem_mib` from `mem_mb`, though not for a group. Its megabytes are decimal, and ours binary.
    if megabytes := resources.get("mem_mb"):
        options["mem"] = f"{-(-megabytes * 10**6 // 2**20)}M"
    if minutes := resources.get("runtime"):
        options["time"] = f"{minutes}m"
    return options | own
