"""NVIDIA's Multi-Process Service, through whose one server many programs use a card."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from gpuce.devices import sysfs
from gpuce.model.device import Device

_DEFAULT_PIPE = "/tmp/nvidia-mps/control"


def is_named_in(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("CUDA_MPS_PIPE_DIRECTORY"))


def is_at_default(environ: Mapping[str, str]) -> bool:
    """Then every CUDA program goes through it, unasked."""
    return os.path.exists(sysfs.node(environ, _DEFAULT_PIPE))


def through_it(devices: Sequence[Device]) -> list[Device]:
    """The same devices, for a job that goes through MPS, where CUDA counts only the server's cards."""
    return [device._replace(details={**device.details, "mps": True}) for device in devices]
