"""`pbs`, the grid's name for whichever PBS a site has."""

from __future__ import annotations

import shutil

from gpuce.targets.batch import Scheduler, Shell, Unreadable
from gpuce.targets.pbs.maui import Maui, MauiSettings
from gpuce.targets.pbs.openpbs import OpenPBS, OpenPBSSettings
from gpuce.targets.pbs.torque import Torque


class AnyPBSSettings(MauiSettings, frozen=True, kw_only=True):
    gpu_resource: str = OpenPBSSettings().gpu_resource
    model_resource: str = OpenPBSSettings().model_resource


class AnyPBS(Torque):
    """A dry run that has no PBS to ask shows Torque's script."""

    Settings = AnyPBSSettings

    def dialect(self, shell: Shell) -> Scheduler:
        # Older releases of Torque answer on standard error.
        reply = shell.run(["qstat", "--version"], ok=None)
        version = (reply.stdout + reply.stderr).strip()
        if "pbs_version" in version:
            return OpenPBS(self.settings)
        if not version.lower().startswith("version:"):
            raise Unreadable(
                f"qstat is neither Torque's nor OpenPBS's (it says {version[:80]!r}); "
                'name the system in the settings, as in [targets.pbs] kind = "torque"'
            )
        # Moab has Maui's commands and msub too, and understands Torque's own requests.
        showq, msub = (shutil.which(name, path=shell.environ.get("PATH")) for name in ("showq", "msub"))
        return Maui(self.settings) if showq and not msub else Torque(self.settings)
