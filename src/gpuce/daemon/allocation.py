"""A daemon inside a batch job notes which one, so that accounting counts those hours once."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from gpuce.home import OUTER_JOB, Home


def note_outer_job(home: Home, environ: Mapping[str, str]) -> None:
    """The id of a Slurm array's task, or of an HTCondor job. Any other job's is in the instance's name."""
    with suppress(OSError):
        if job := _slurm_task(environ) or _htcondor_job(environ):
            os.symlink(job, f"{home.local}/{OUTER_JOB}")


def _slurm_task(environ: Mapping[str, str]) -> str | None:
    array, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else None


def _htcondor_job(environ: Mapping[str, str]) -> str | None:
    if "_CONDOR_JOB_AD" not in environ:
        return None
    with open(environ["_CONDOR_JOB_AD"], errors="replace") as file:
        ad = file.read()
    cluster, job = (re.search(rf"^{name} *= *(\d+)", ad, re.M | re.I) for name in ("ClusterId", "ProcId"))
    return f"{cluster[1]}.{job[1]}" if cluster and job else None
