"""The probes of `gpuce certify`. Each runs real jobs, and returns what it saw or raises what it did not."""

from __future__ import annotations

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from typing import Unpack

from gpuce import settings
from gpuce.accounting.apel.records import job_record, message
from gpuce.accounting.periods import ALWAYS
from gpuce.api.options import JobOptions, targets
from gpuce.client import Client, Job
from gpuce.connections.local import SocketConnection
from gpuce.connections.opening import open_service
from gpuce.grid.glue.description import describe
from gpuce.home import Home
from gpuce.model.device import FREE, model_matches
from gpuce.model.errors import Refused
from gpuce.model.usage import RunUsage
from gpuce.store.accounts.corrections import read_corrections
from gpuce.store.accounts.sources import visit_sources

_MASKS = 'echo "${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-$ZE_AFFINITY_MASK}}"'
_MOST_AT_ONCE = 9


class Failed(Exception):
    pass


class NotApplicable(Exception):
    pass


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


class Probes:
    """`options` go to every job. `image` goes to every job only where the target needs one."""

    NAMES = (
        "count",
        "model",
        "mode",
        "no shared card",
        "container",
        "sandbox",
        "cancel",
        "receipt",
        "APEL",
        "GLUE",
    )

    def __init__(self, options: JobOptions, image: str | None, wait_limit: float) -> None:
        self._client = Client()
        self._options = options
        self._image = image
        self._wait_limit = wait_limit
        on = options.get("on")
        self._cards = [
            card
            for card in self._client.gpus(on=on if on is None else targets(on))
            if card.state in (FREE, "allocated")
        ]

    def run(self, name: str) -> str:
        expect(self._cards, "the target has no GPU that can be given out")
        probe: Callable[[], str] = getattr(self, "_" + name.lower().replace(" ", "_"))
        return probe()

    def _count(self) -> str:
        wanted = min(max(Counter(card.node for card in self._cards).values()), 2)
        job, mask = self._succeed(_MASKS, gpus=wanted)
        expect(
            len(job.gpus) == wanted,
            f"job {job.id} asked for {wanted} GPUs, and its receipt has {len(job.gpus)}",
        )
        if not mask:
            raise NotApplicable("no variable names the job's devices there, so they cannot be counted")
        expect(len(set(mask.split(","))) == wanted, f"job {job.id} asked for {wanted} GPUs, and saw {mask}")
        return f"job {job.id} asked for {wanted}, and saw {mask}"

    def _model(self) -> str:
        if not (model := next((card.model for card in reversed(self._cards) if card.model), None)):
            raise NotApplicable("the target names no models")
        job, _ = self._succeed("true", gpu_model=model)
        if (found := job.gpus[0]["model"]) is None:
            raise NotApplicable("the node shows no driver that could name the card")
        expect(model_matches(model, found), f"job {job.id} asked for {model}, and got {found}")
        return f"job {job.id} got {found}"

    def _mode(self) -> str:
        query = "nvidia-smi --query-gpu=compute_mode --format=csv,noheader -i $GPUCE_GPU_UUIDS 2>/dev/null || true"
        job, seen = self._succeed(query, gpu_mode="exclusive_process")
        for warning in job.warnings:
            if "compute mode" in warning:
                raise NotApplicable(warning)
        expect(
            not seen or seen.lower() == "exclusive_process", f"job {job.id} found its card in the mode {seen}"
        )
        return (
            f"job {job.id} had exclusive_process, by the word of {'nvidia-smi' if seen else 'its shepherd'}"
        )

    def _no_shared_card(self) -> str:
        count = min(len(self._cards) + 1, _MOST_AT_ONCE)
        with self._submitted('date +%s; sleep 3; date +%s; echo "$GPUCE_GPU_UUIDS"', count) as jobs:
            ran = [(job.id, self._output(job).split()) for job in self._ended(jobs)]
        if any(len(words) < 3 for _, words in ran):
            raise NotApplicable("the node shows no driver, so cards cannot be told apart")
        for (one, (began, ended, card)), (other, theirs) in combinations(ran, 2):
            overlap = min(int(ended), int(theirs[1])) > max(int(began), int(theirs[0]))
            expect(not overlap or card != theirs[2], f"jobs {one} and {other} had {card} at the same time")
        return f"{count} jobs, and no two on one card at once"

    def _container(self) -> str:
        if self._image is None:
            raise NotApplicable("give --image, an image that has sh")
        job, count = self._succeed("echo $GPUCE_GPU_COUNT", image=self._image)
        expect(count == "1", f"job {job.id} saw {count!r} GPUs in its container")
        return f"job {job.id} ran in {self._image}"

    def _sandbox(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "sent").write_text(text := os.urandom(8).hex())
            job, _ = self._succeed("cp sent returned", input=f"{folder}/sent", output="returned")
            returned = [Path(path).read_text() for path in self._client.output(job, folder)]
        expect(returned == [text], f"job {job.id} did not return the file that it was sent")
        return f"job {job.id} returned the file that it was sent"

    def _cancel(self) -> str:
        with self._running() as job:
            self._client.cancel(job)
            (ended,) = self._ended([job])
        expect(ended.state == "cancelled", f"job {job.id} ended as {ended.state}")
        return f"job {job.id} was running, and is cancelled"

    def _receipt(self) -> str:
        with self._submitted("sleep 2; exit 3") as jobs:
            (job,) = self._ended(jobs)
        expect(job.exit_code == 3, f"job {job.id} exited with 3, and is {job.state}: {job.reason}")
        held = job.usage.gpu_seconds or 0
        expect(held >= 1 and job.started_at and job.node, f"job {job.id} has no times or node in its receipt")
        return f"job {job.id} has its exit status, and {held:.1f} GPU-seconds"

    def _apel(self) -> str:
        began, home = time.time(), Home()
        if os.environ.get("GPUCE_SERVER") or (home.system and os.geteuid() != 0):
            before = self._jobs_counted(began)
            job, _ = self._succeed("sleep 1")
            expect(self._jobs_counted(began) > before, f"job {job.id} did not reach the site's accounts")
            return f"job {job.id} is in the accounts that APEL records are made from"
        job, _ = self._succeed("sleep 1")
        runs: list[RunUsage] = []
        corrected = read_corrections(home, since=began)
        visit_sources(home, lambda source: runs.extend(source.runs_ending(began, ALWAYS.until)), corrected)
        found = [
            run for run in runs if (run.native_id, run.target) == (job.native_id or str(job.id), job.target)
        ]
        expect(len(found) == 1, f"job {job.id} is in the accounts {len(found)} times")
        record = job_record(found[0], settings.read_site("certify"))
        expect(
            int(record["WallDuration"] or 0) >= 1 and message("jobs", [record]),
            f"its record is wrong: {record}",
        )
        return f"job {job.id} makes one record, which was not published"

    def _glue(self) -> str:
        with self._running() as job:
            if address := os.environ.get("GPUCE_SERVER"):
                with open_service(address, os.environ) as service:
                    published = service.glue("certify", job.target)
            else:
                with SocketConnection() as local:
                    published = describe(local, settings.read_site("certify"), local.environ, [job.target])
        counts = [one for one in published["ComputingManagerAccelerator"] if one["Type"] == "GPU"]
        expect(counts and counts[0]["UsedSlots"], f"no GPU is published as used while job {job.id} runs")
        return f"{counts[0]['UsedSlots']} of {counts[0]['TotalSlots']} GPUs were published as used"

    def _jobs_counted(self, since: float) -> int:
        start = datetime.fromtimestamp(since - 60, UTC).isoformat()
        return self._client.usage(since=start)["total"]["jobs"]

    @contextmanager
    def _submitted(self, script: str, count: int = 1, **options: Unpack[JobOptions]) -> Iterator[list[Job]]:
        """Whatever happens, the jobs are cancelled afterwards."""
        options = {"name": "certify-{n}", "time": "10m", **self._options, **options}
        try:
            jobs = self._client.sweep(["sh", "-c", script], {"n": range(count)}, **options)
        except Refused as error:
            if "--image" in str(error) and self._image and "image" not in options:
                self._options["image"] = self._image
                options["image"] = self._image
                jobs = self._client.sweep(["sh", "-c", script], {"n": range(count)}, **options)
            elif "cannot honour" in str(error):
                raise NotApplicable(str(error).partition(";")[0]) from None
            else:
                raise
        try:
            yield jobs
        finally:
            self._client.cancel(jobs)

    @contextmanager
    def _running(self) -> Iterator[Job]:
        with self._submitted("exec sleep 600") as (job,):
            deadline = time.monotonic() + self._wait_limit
            while (job := self._client.job(job)).state != "running":
                expect(
                    not job.done and time.monotonic() < deadline, f"job {job.id} is {job.state}: {job.reason}"
                )
                time.sleep(0.5)
            yield job

    def _succeed(self, script: str, **options: Unpack[JobOptions]) -> tuple[Job, str]:
        with self._submitted(script, **options) as jobs:
            (job,) = self._ended(jobs)
        return job, self._output(job)

    def _output(self, job: Job) -> str:
        expect(job.state == "succeeded", f"job {job.id} is {job.state}: {job.reason}")
        return self._client.logs(job).stdout.strip()

    def _ended(self, jobs: list[Job]) -> list[Job]:
        try:
            return self._client.wait(jobs, timeout=self._wait_limit)
        except TimeoutError:
            late = next((one for job in jobs if not (one := self._client.job(job)).done), jobs[0])
            raise Failed(f"job {late.id} is still {late.state}: {late.reason}") from None
