"""How close together cards are, from where they hang in the PCI tree. It is the same for every vendor."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuce.devices import sysfs


def place_of(pci: str | None, environ: Mapping[str, str]) -> list[str]:
    """A card's NUMA node and then each bridge on the way to it. The longer a common start, the closer."""
    link = f"{sysfs.root(environ)}/bus/pci/devices/{pci}"
    if not os.path.islink(link):
        return []
    bridges = [part for part in os.readlink(link).split("/")[:-1] if ":" in part]
    return [sysfs.text_or_none(f"{link}/numa_node") or "", *bridges]
