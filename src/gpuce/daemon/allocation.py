"""A daemon inside a batch job notes which one, so that accounting counts those hours once."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from gpuce.home import OUTER_JOB, Home


def note_outer_job(home: Home, environ: Mapping[str, str]) -> None:
    """A Slurm array's number, or an HTCondor cluster's. Any other job's is in the instance's name."""
    with suppress(OSError):
        if number := environ.get("SLURM_ARRAY_JOB_ID") or _cluster_id(environ):
            os.symlink(number, f"{home.local}/{OUTER_JOB}")


def _cluster_id(environ: Mapping[str, str]) -> str | None:
    if "_CONDOR_JOB_AD" not in environ:
        return None
    with open(environ["_CONDOR_JOB_AD"], errors="replace") as ad:
        found = re.search(r"^ClusterId *= *(\d+)", ad.read(), re.M | re.I)
    return found[1] if found else None
