"""Runs each of Snakemake's jobs, or groups of them, as a job of gpuce's."""

# Snakemake imports every plug-in whenever it starts, so gpuce's client is loaded only on first use.
from __future__ import annotations

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface

import gpuce
from snakemake_executor_plugin_gpuce.resources import job_options

# An ending is seen at once. Jobs that were submitted meanwhile are watched from the next round on.
_ROUND_SECONDS = 0.5
_PAUSE_AFTER_ERROR_SECONDS = 10


class RuleExecutor(RemoteExecutor):
    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("--executor gpuce does not take --immediate-submit")
        self._client = gpuce.Client()
        self._shares_folders = cache(self._client.shares_folders)
        if target := self.executor_settings.on:
            try:
                self._check(
                    target
                )  # Now, since Snakemake removes a job's old outputs before it submits the job.
            except gpuce.GpuceError as error:
                raise WorkflowError(f"--gpuce-on: {error}") from None
        # Snakemake's own list is empty during a status check, so a Ctrl-C then would find nothing to cancel.
        self._unfinished: set[int] = set()
        # Ctrl-C cannot come between a submission and its note in that set, since it only strikes the main thread.
        self._submitter = ThreadPoolExecutor(1)

    def run_job(self, job: JobExecutorInterface) -> None:
        try:
            queued = self._submitter.submit(self._submit, job, self.format_job_exec(job)).result()
        except gpuce.GpuceError as error:
            # If this were raised, Snakemake would cancel all the jobs that are running.
            self.logger.error(f"gpuce did not take {_name_of(job)}: {error}")
            self.report_job_error(SubmittedJobInfo(job))
            return
        self.logger.info(f"Submitted {_name_of(job)} as gpuce job {queued.id}.")
        for warning in queued.warnings:
            self.logger.warning(f"gpuce job {queued.id}: {warning}")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=str(queued.id)))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        active = {int(info.external_jobid): info for info in active_jobs}
        # The wait below takes the place of Snakemake's pause of ten seconds.
        self.next_seconds_between_status_checks = 0 if active else _ROUND_SECONDS
        try:
            endings = self._endings(list(active)) if active else {}
        except gpuce.GpuceError as error:
            # The jobs do not need the daemon, so the workflow can outlast it.
            self.logger.warning(f"Cannot ask gpuce about its jobs for now: {error}")
            self.next_seconds_between_status_checks, endings = _PAUSE_AFTER_ERROR_SECONDS, {}
        for number, ended in endings.items():
            self._unfinished.discard(number)
            self._report(active.pop(number), ended)
        for info in active.values():
            yield info

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        self._submitter.shutdown()
        if jobs := sorted(self._unfinished):
            self._client.cancel(jobs)
            # Snakemake is about to unlock its folder, in which they may still be writing.
            while jobs:
                jobs = sorted(set(jobs) - self._endings(jobs).keys())

    def _check(self, target: str | None) -> None:
        if not self._shares_folders(target):
            where = target or "the default target"
            raise gpuce.Refused(f"Snakemake needs this machine's folders, which jobs on {where} do not see")

    def _submit(self, job: JobExecutorInterface, line: str) -> gpuce.Job:
        options = {"name": _name_of(job), "on": self.executor_settings.on}
        options |= job_options(dict(job.resources.items()), job.threads)
        self._check(options["on"])
        variables = [f"{name}={value}" for name, value in self.envvars().items()]
        options["env"] = [*variables, options["env"]] if "env" in options else variables
        queued = self._client.submit(["bash", "-c", line], **options)
        self._unfinished.add(queued.id)
        return queued

    def _endings(self, jobs: list[int]) -> dict[int, gpuce.Job | None]:
        """None is for one that was purged before its ending was seen."""
        try:
            return {job.id: job for job in self._client.wait_any(jobs, timeout=_ROUND_SECONDS)}
        except gpuce.Refused:
            if purged := set(jobs) - {job.id for job in self._client.jobs()}:
                return dict.fromkeys(purged)
            raise

    def _report(self, info: SubmittedJobInfo, ended: gpuce.Job | None) -> None:
        if ended and ended.state == "succeeded":
            self.report_job_success(info)
            return
        # Snakemake would drop the message of a group's error, so it goes by itself.
        outcome = f"{ended.state}: {ended.reason}" if ended else "was purged"
        self.logger.error(f"gpuce job {info.external_jobid} ({_name_of(info.job)}) {outcome}")
        # --show-failed-logs stops at the first log that is empty, and standard error never is.
        logs = filter(None, [ended.stderr_path, ended.stdout_path] if ended else [])
        self.report_job_error(info, aux_logs=list(dict.fromkeys(logs)))


def _name_of(job: JobExecutorInterface) -> str:
    if job.is_group():
        return "+".join(sorted(job.rules))  # A pipe's group has only a random name.
    return " ".join([job.name, *(f"{name}={value}" for name, value in job.wildcards_dict.items())])
