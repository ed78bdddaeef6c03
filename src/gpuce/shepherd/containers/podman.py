"""Podman, as root or rootless. Its `--gpus` is never used, since some releases accept it and do nothing."""

from __future__ import annotations

import os

from gpuce.model.attempt import CgroupLimits
from gpuce.shepherd.containers.engine import Engine


class Podman(Engine):
    name = "podman"
    # One process keeps a user's namespace alive for all their containers.
    leaves_services = True
    waits_for_visitors = True

    def own_options(self) -> list[str]:
        # The container's root is whoever runs Podman. Groups such as `render` may be what opens a device.
        return ["--user=0:0", "--http-proxy=false", *["--group-add=keep-groups"] * bool(os.getuid())]

    def limit_options(self, limits: CgroupLimits) -> list[str]:
        # Without root it then stays in the shepherd's cgroup. The user's systemd would move it out.
        return ["--cgroup-manager=cgroupfs"] if os.getuid() else super().limit_options(limits)

    def takes_cdi(self) -> bool:
        return True
