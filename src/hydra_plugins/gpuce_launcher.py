"""`hydra/launcher=gpuce`: each run of a multirun is a job.

Hydra imports every plug-in whenever it starts, so gpuce's client is loaded only on first use.
"""

from __future__ import annotations

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job, setup_globals
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override, open_dict

import gpuce

log = logging.getLogger(__name__)

ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpuce",
    provider="gpuce",
    node={
        "_target_": "hydra_plugins.gpuce_launcher.GpuceLauncher",
        **dict.fromkeys(gpuce.JobOptions.__annotations__),
        # The same as `on`, which YAML reads as true.
        "target": None,
        "name": "${hydra.job.name}",
        "env": {},
    },
)


class GpuceLauncher(Launcher):
    def __init__(self, **_: object) -> None:
        """The options are read from each run's own config, where they may differ."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        folder = Path(str(self._config.hydra.sweep.dir))
        folder.mkdir(parents=True, exist_ok=True)
        runs = [self._compose(overrides, n) for n, overrides in enumerate(job_overrides, initial_job_idx)]
        sweeps: list[str] = []
        try:
            futures = self._queue(runs, sweeps)
            log.info(f"Launched {len(runs)} job{'s' * (len(runs) != 1)} with gpuce, into {folder}")
            for run, future in zip(runs, futures, strict=True):
                overrides = " ".join(_overrides(run))
                log.info(f"\t#{run.hydra.job.num} is job {future.job} : {overrides}")
            outcomes = list(map(_outcome, runs, futures))
        except KeyboardInterrupt:
            if sweeps:
                log.warning(f"The jobs go on. To stop them: gpuce cancel {' '.join(sweeps)}")
            sys.exit(130)  # A traceback would bury that.
        _bring_back([future.job for future in futures])
        return outcomes

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        """Here and not in the job, so that a run which waits is safe from edits to the config files."""
        run = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(run):
            run.hydra.job.num = number
        return run

    def _queue(self, runs: list[DictConfig], sweeps: list[str]) -> list[gpuce.JobFuture[JobReturn]]:
        """Runs that have the same options are one sweep, which is added to `sweeps`. A refusal cancels them all."""
        alike = defaultdict(list)
        for run in runs:
            alike[repr(_options(run))].append(run)
        function = _runner(self._context, self._task, self._config)
        futures: dict[int, gpuce.JobFuture[JobReturn]] = {}
        try:
            for group in alike.values():
                pool = gpuce.Executor(**_options(group[0]))
                queued = pool.sweep(function, group, params=_parameters(group))
                sweeps.append(f"sweep:{queued[0].job}")
                pool.shutdown(wait=False)
                futures |= {run.hydra.job.num: future for run, future in zip(group, queued, strict=True)}
        except gpuce.GpuceError as error:
            if futures:
                gpuce.Client().cancel([future.job for future in futures.values()])
            raise CompactHydraException(f"gpuce: {error}") from None
        return [futures[run.hydra.job.num] for run in runs]


def _options(run: DictConfig) -> dict[str, Any]:
    options = OmegaConf.to_container(run.hydra.launcher, resolve=True)
    return {name: value for name, value in options.items() if name != "_target_" and value is not None}


def _overrides(config: DictConfig, of: str = "task") -> list[str]:
    """As they were typed, with no interpolation resolved."""
    return list(OmegaConf.to_container(config.hydra.overrides[of]))


def _parameters(runs: list[DictConfig]) -> list[dict[str, str]]:
    """The overrides, for `gpuce ls` and `gpuce why`."""
    rows = [dict(one.lstrip("+").partition("=")[::2] for one in _overrides(run)) for run in runs]
    names = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name, "") for name in names} for row in rows]


def _runner(
    context: HydraContext, task: TaskFunction, multirun: DictConfig
) -> Callable[[DictConfig], JobReturn]:
    """What a job calls. It is nested, and so pickled whole, and uses nothing of this module, which a host may lack."""
    singletons = Singleton.get_state()
    of_multirun = {"-m", "--multirun", *_overrides(multirun, "hydra"), *_overrides(multirun)}
    script_and_flags = [word for word in sys.argv if word not in of_multirun]

    def run(config: DictConfig) -> JobReturn:
        Singleton.set_state(singletons)
        setup_globals()
        with flag_override(config, ["readonly", "struct"], False):
            config.hydra.job.id = os.environ["GPUCE_JOB_ID"]
            # It is another folder in a snapshot, and on a host.
            config.hydra.runtime.cwd = os.getcwd()
        # Lightning starts its other ranks by running the script again. That must be this run, and not the multirun.
        overrides = OmegaConf.to_container(config.hydra.overrides)
        sys.argv[:] = [*script_and_flags, *overrides["hydra"], *overrides["task"], "hydra.mode=RUN"]
        main = sys.modules["__main__"]
        main.__spec__ = None
        vars(main).pop("__file__", None)
        if os.path.isfile(sys.argv[0]):  # A spawned child imports it, to find the script's functions.
            main.__file__ = os.path.abspath(sys.argv[0])
        returned = run_job(
            hydra_context=context,
            task_function=task,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
        )
        _ = returned.return_value  # This raises what the task did, and so fails the job.
        return returned

    return run


def _outcome(run: DictConfig, future: gpuce.JobFuture[JobReturn]) -> JobReturn:
    """A failure is the sweeper's to judge, be it an exception, a crash, a time limit or a cancel."""
    # Python would miss a Ctrl-C that came just as a wait with no timeout began.
    while not future.done():
        wait([future], timeout=1)
    try:
        return future.result()
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and not error.code:
            # Raised by the sweeper, it would end the multirun with status 0, and hide a later run's failure.
            return JobReturn(overrides=_overrides(run), status=JobStatus.COMPLETED)
        log.error(f"#{run.hydra.job.num}, job {future.job}, did not succeed: {error!r}")
        failed = JobReturn(overrides=_overrides(run), status=JobStatus.FAILED)
        failed.return_value = error
        return failed


def _bring_back(jobs: list[int]) -> None:
    """The output folders of those that ran on hosts."""
    client = gpuce.Client()
    try:
        if travelled := [job for job in jobs if client.job(job).folder_on_host]:
            client.results(travelled)
    except gpuce.GpuceError as error:
        log.warning(f"Cannot bring back what the runs wrote, so try `gpuce output` later: {error}")
