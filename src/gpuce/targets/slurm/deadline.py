"""What a shepherd must know of how Slurm will end its job."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from signal import Signals

from gpuce.formats.sbatch.values import warning_signal
from gpuce.model.attempt import SchedulersWarning
from gpuce.targets.batch import Batch, JobSpec
from gpuce.targets.slurm import shape

# By sbatch's manual, a warning may come this much earlier than was asked.
_EARLY_SECONDS = 60


def tell_shepherds(batch: Batch, environ: Mapping[str, str]) -> None:
    warning = slurms_warning(batch.spec, environ)
    for order in batch.orders:
        # Slurm sets it from release 23.02.
        order["allocation"]["end_variable"] = "SLURM_JOB_END_TIME"
        if warning:
            order["allocation"]["warning"] = warning


def slurms_warning(spec: JobSpec, environ: Mapping[str, str]) -> SchedulersWarning | None:
    exported = "" if spec.signal else environ.get("SBATCH_SIGNAL", "")
    with suppress(ValueError, KeyError):  # There is none, or sbatch will refuse it.
        for_script, warning = warning_signal(shape.native_options(spec).get("signal") or exported)
        name, _, seconds = warning.removesuffix("s").partition("@")
        number = int(Signals["SIG" + name.removeprefix("SIG")])
        return {"signal": number, "before": int(seconds) + _EARLY_SECONDS, "unseen": not for_script}
    return None
