"""The kubectl commands for each step of a job's life."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from msgspec.structs import replace

from gpuce.model.errors import GpuceError
from gpuce.system import disk, owners
from gpuce.system.owners import OwnerPool
from gpuce.targets.batch import (
    Batch,
    CommandFailed,
    Handover,
    JobSpec,
    Node,
    Refused,
    Scheduler,
    Shell,
    Status,
    Tracked,
    Unreadable,
)
from gpuce.targets.direct import constraint_pairs, require_utf8
from gpuce.targets.kubernetes import credentials, events, kueue, listings, logs, manifest
from gpuce.targets.kubernetes.kubectl import Object, Place, by_place
from gpuce.targets.kubernetes.manifest import KubernetesSettings

_PRINT_ID = "--output=jsonpath={.metadata.namespace}/{.metadata.name}"
_LOGS_AT_ONCE = 4
_SIGHT_SECONDS = 60


class Kubernetes(Scheduler):
    Settings = KubernetesSettings
    expresses = frozenset(
        {"gpus", "gpu_model", "gpu_mem", "cpus", "mem", "time", "constraint"}
        | {"image", "entrypoint", "grace"}
    )
    verbs = frozenset({"cancel", "hold", "release"})
    programs = ("kubectl",)
    site_variables = ("KUBECONFIG",)
    runs_shepherd = False
    shared_folder = False
    # A webhook or a policy may refuse with any status and any words.
    transient = (
        r"(?ms)\A(?!.*denied (the )?request).*(^Unable to connect to the server"
        r"|^The connection to the server \S+ was refused|^error: [^\n]*(dial tcp|Client\.Timeout|unexpected EOF)"
        r"|^Error from server \((ServiceUnavailable|TooManyRequests|Timeout|ServerTimeout)\)"
        r"|^Error from server[^\n]*: (etcdserver:|failed calling webhook|status unknown for quota"
        r"|Operation cannot be fulfilled on resourcequotas))"
    )
    full = "is forbidden: exceeded quota: "
    answers_root = True
    without_gpus = (
        'set resource if they go by another name, device_class = "gpu.nvidia.com" or the like if they come by '
        "Dynamic Resource Allocation, or check_nodes = false if their nodes start on demand"
    )

    def __init__(self, settings: KubernetesSettings) -> None:
        super().__init__(settings)
        self.matches_gpu_memory = bool(settings.device_class)
        # What a Job may have beside it, under its own name.
        self._companions = ["secret", *["resourceclaimtemplate"] * bool(settings.device_class)]
        # When root was last found to see the jobs of those whose contexts lead to a server.
        self._seen_at: dict[str | None, float] = {}

    def witness(self, shell: Shell, words: Mapping[str, Any]) -> Shell:
        shell, server = credentials.for_root(shell, self.settings.root_kubeconfig), words.get("server")
        if time.monotonic() - self._seen_at.get(server, -inf) > _SIGHT_SECONDS:
            credentials.require_sight(shell, self._roots_place(self.settings.namespace), server)
            self._seen_at[server] = time.monotonic()
        return shell

    def inventory(self, shell: Shell) -> list[Node] | None:
        place = self._place(shell)
        # Only Kubernetes can tell which devices a class selects.
        if self.settings.device_class or not self.settings.check_nodes:
            place.get(shell, "jobs", "--field-selector=metadata.name=gpuce")  # Only to see that it answers.
            return None
        if (nodes := place.get_if_allowed(shell, "nodes")) is None:
            return None
        unfinished = "pods", "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
        if (pods := place.get_if_allowed(shell, *unfinished, "--all-namespaces")) is not None:
            return listings.nodes(nodes, pods, self.settings)
        doubt = "unless another namespace holds it, which you may not see"
        return [
            replace(node, cards=[replace(card, reason=card.reason or doubt) for card in node.cards])
            for node in listings.nodes(nodes, place.get(shell, *unfinished), self.settings)
        ]

    def resolve(self, shell: Shell | None, spec: JobSpec, models: list[str] | None) -> dict[str, Any]:
        if not spec.image:
            raise Refused("Kubernetes runs only containers; name one with --image")
        if spec.stderr not in (None, spec.stdout):
            raise Refused("a pod has one log for both streams; leave out --stderr, and --stdout gets it")
        if spec.entrypoint == "" and not spec.command:
            raise Refused("an empty --entrypoint leaves nothing to run; give a command")
        require_utf8([*spec.command, spec.entrypoint or ""], "Kubernetes")
        selector = constraint_pairs(spec.constraint)
        place = self._place(shell)
        if shell and selector and self.settings.check_nodes:
            nodes = place.get_if_allowed(shell, "nodes")
            if nodes and not any(selector.items() <= node["metadata"]["labels"].items() for node in nodes):
                raise Refused(f"no node has the labels {spec.constraint}, so the job would wait for ever")
        words = {"models": models, **place._asdict()}
        if shell and owners.is_other(shell.user.uid):
            words["server"] = place.server(shell) or ""
        return words

    def render(self, batch: Batch) -> Handover:
        text = json.dumps(manifest.job(batch, self.settings), indent=2) + "\n"
        return Handover(text, _place_of(batch).kubectl("create", "--filename=script", _PRINT_ID))

    def prepare(self, shell: Shell, batch: Batch) -> None:
        if "server" in batch.words and _place_of(batch).server(shell) != batch.words["server"]:
            raise Refused(
                f"your context no longer leads to {batch.words['server']}, where the site follows jobs"
            )
        # For `find`, by when the user's current context may be another.
        disk.write_json(f"{batch.folder}/place", _place_of(batch)._asdict(), durable=True)

    def submit(self, shell: Shell, batch: Batch, handover: Handover) -> list[str]:
        place = _place_of(batch)
        companions = [manifest.secret(batch, self.settings)] if batch.variables[0] else []
        if manifest.claims_devices(batch, self.settings):
            companions.append(manifest.claim_template(batch, self.settings))
        try:
            for companion in companions:
                # On its input, so that a Secret's values are on no disk and no command line.
                shell(*place.kubectl("create", "--filename=-"), text=json.dumps(companion))
            return self._created(place, shell(*handover.command))
        except CommandFailed as error:
            if companions and error.status is not None and re.search(self.transient, str(error)):
                # The next try makes its own. On a shared site it is root who looks next, and may not delete these.
                with suppress(CommandFailed):
                    self.find(shell, batch.name, 1)
            raise

    def parse_ids(self, reply: str, size: int) -> list[str]:
        if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", reply.strip()):
            raise Unreadable(f"kubectl printed no Job's name: {reply.strip()[:200]!r}")
        return [reply.strip()]

    def find(self, shell: Shell, name: str, size: int) -> list[str] | None:
        job = manifest.object_name(name)
        if shell.about:
            place = self._roots_place(self.settings.namespace)
            found = place.get(shell, "jobs", f"--field-selector=metadata.name={job}", *place.anywhere)
            return [
                Place(self.settings.context, one["metadata"]["namespace"]).native_id(job) for one in found[:1]
            ] or None
        # Without the file, nothing was submitted.
        noted = disk.read_json(f"{shell.cwd}/place")
        place = Place(**noted) if noted else self._place(shell)
        if reply := shell(*place.kubectl("get", "job", job, "--ignore-not-found", _PRINT_ID)):
            return self._created(place, reply)
        with suppress(CommandFailed):
            _delete(shell, place, *(f"{kind}/{job}" for kind in self._companions))
        return None

    def status(self, shell: Shell, ids: Sequence[str]) -> dict[str, Status]:
        found: dict[str, Status] = {}
        for own, jobs in by_place(ids).items():
            place = self._roots_place(own.namespace) if shell.about else own
            statuses = _statuses(shell, place, jobs)
            found |= {own.native_id(job): replace(statuses[job], label=job) for job in jobs}
        return found

    def control(self, shell: Shell, verb: str, ids: Sequence[str]) -> None:
        for place, jobs in by_place(ids).items():
            objects = _ours(shell, place)
            pods = listings.pods_by_job(objects)
            placed = {job: pods[job] for job in jobs if job in pods and pods[job]["spec"].get("nodeName")}
            if verb == "cancel":
                stopping = {job for job, pod in placed.items() if _stop(shell, place, pod)}
                _delete(shell, place, *(f"job/{job}" for job in jobs if job not in stopping))
            elif verb == "hold" and placed:
                # Suspending a Job kills its pod, and releasing it would run the program again.
                raise GpuceError(f"the pod of {next(iter(placed))} is on a node already")
            else:
                _set_held(shell, place, jobs, objects, verb == "hold")

    def collect(self, shell: Shell, attempts: Sequence[Tracked]) -> None:
        with OwnerPool(_LOGS_AT_ONCE) as threads:
            list(threads.map(lambda attempt: logs.copy(shell, attempt, self.settings.patience), attempts))

    def forget(self, shell: Shell, ids: Sequence[str]) -> None:
        for place, jobs in by_place(ids).items():
            _delete(shell, place, *(f"{kind}/{job}" for kind in ("job", *self._companions) for job in jobs))

    def _place(self, shell: Shell | None) -> Place:
        """Where a job that is submitted now goes. Inside a pod, kubectl has no context and needs none."""
        place = Place(self.settings.context, self.settings.namespace)
        if shell is not None and shell.about:
            return self._roots_place(place.namespace)
        if shell is None or all(place):
            return place
        current = shell.run(place.kubectl("config", "view", "--minify", "--output=json"), ok=None)
        if current.returncode:
            return place
        (context,) = json.loads(current.stdout)["contexts"]
        return Place(context["name"], place.namespace or context["context"].get("namespace", "default"))

    def _roots_place(self, namespace: str) -> Place:
        """The name of a user's context means nothing in root's kubeconfig."""
        return Place("" if self.settings.root_kubeconfig else self.settings.context, namespace)

    def _created(self, place: Place, reply: str) -> list[str]:
        namespace, job = self.parse_ids(reply, 1)[0].split("/")
        return [place._replace(namespace=namespace).native_id(job)]


def _place_of(batch: Batch) -> Place:
    return Place(batch.words["context"], batch.words["namespace"])


def _ours(shell: Shell, place: Place) -> list[Object]:
    """Pods come first, so that a Job is never listed as it was before its pod went."""
    return place.get(shell, "pods,jobs", f"--selector={manifest.MANAGED_BY}=gpuce")


def _jobs(objects: Sequence[Object]) -> dict[str, Object]:
    return {one["metadata"]["name"]: one for one in objects if one["kind"] == "Job"}


def _statuses(shell: Shell, place: Place, jobs: Sequence[str]) -> dict[str, Status]:
    """Events and Kueue are asked only about what the Jobs and their pods leave open."""
    objects = _ours(shell, place)
    listed = listings.statuses(objects)
    found = {job: listed[job] for job in jobs if job in listed}
    if unexplained := [job for job in jobs if job not in found or found[job] is listings.NO_POD]:
        said = events.by_job(place.get_if_allowed(shell, "events") or ())
        for job in unexplained:
            told = said.get(job, {})
            found[job] = events.of_podless(told, found[job]) if job in found else events.of_removed(told)
    if suspended := [job for job in jobs if found[job] is listings.SUSPENDED]:
        workloads, manifests = kueue.workloads(shell, place), _jobs(objects)
        found |= {job: kueue.status(manifests[job], workloads.get(job)) or found[job] for job in suspended}
    return found


def _set_held(shell: Shell, place: Place, jobs: Sequence[str], objects: Sequence[Object], held: bool) -> None:
    workloads, manifests = kueue.workloads(shell, place), _jobs(objects)
    plain = [job for job in jobs if job not in workloads]
    if hidden := [job for job in plain if job in manifests and kueue.queue_of(manifests[job])]:
        raise GpuceError(f"Kueue queues {hidden[0]}, and has no Workload for it that you may see")
    queued = [f"{kueue.WORKLOADS}/{workloads[job]['metadata']['name']}" for job in jobs if job in workloads]
    _patch(shell, place, queued, active=not held)
    _patch(shell, place, [f"job/{job}" for job in plain], suspend=held)


def _stop(shell: Shell, place: Place, pod: Object) -> bool:
    """Deleting a pod would take its log along. A deadline that has passed stops it with the same grace."""
    try:
        _patch(shell, place, [f"pod/{pod['metadata']['name']}"], activeDeadlineSeconds=1)
    except CommandFailed as error:
        if not re.search(r"\((Forbidden|NotFound)\)", str(error)):
            raise
        return False
    return True


def _patch(shell: Shell, place: Place, objects: Sequence[str], **spec: object) -> None:
    if objects:
        shell(*place.kubectl("patch", *objects, "--type=merge", f"--patch={json.dumps({'spec': spec})}"))


def _delete(shell: Shell, place: Place, *objects: str) -> None:
    if objects:
        shell(*place.kubectl("delete", *objects, "--ignore-not-found", "--wait=false"))
