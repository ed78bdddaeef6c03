"""From a job to the objects that Kubernetes is given. Pure."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Mapping
from typing import Any

from msgspec import field

from gpuce.model.device import USABLE_MEMORY
from gpuce.targets.batch import Batch, BatchSettings
from gpuce.targets.direct import constraint_pairs, own_variables, require_utf8
from gpuce.targets.kubernetes.kubectl import Object

CONTAINER = "main"
_CLAIM = "gpus"
MANAGED_BY = "app.kubernetes.io/managed-by"
# A result travels as the container's termination message. No warning is sent here, so nothing reads the other.
_ANSWER_FILES = {"GPUCE_RESULT": "/dev/termination-log", "GPUCE_DONE": "/dev/shm/gpuce.done"}
# These make the Job itself record how its pod failed, which matters once the pod is gone.
_FAILURE_RULES = [
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "FailJob", "onExitCodes": {"containerName": CONTAINER, "operator": "NotIn", "values": [0]}},
]


class KubernetesSettings(BatchSettings, frozen=True, kw_only=True):
    # Left out, these are kubectl's current ones when a job is submitted.
    context: str = ""
    namespace: str = ""
    # For the system daemon's questions. Left out, it is the daemon's KUBECONFIG, or root's usual file.
    root_kubeconfig: str = ""
    resource: str = "nvidia.com/gpu"
    # With Dynamic Resource Allocation, GPUs are claimed from this class in place of the resource.
    device_class: str = ""
    # The nodes' labels for their GPUs' model, and for each one's memory in MiB.
    model_label: str = "nvidia.com/gpu.product"
    memory_label: str = "nvidia.com/gpu.memory"
    # For all that is created.
    labels: dict[str, str] = field(default_factory=dict)
    # Further fields of the pod's spec and of its container, in Kubernetes's own words.
    pod: dict[str, Any] = field(default_factory=dict)
    container: dict[str, Any] = field(default_factory=dict)
    # Off where nodes are started on demand, so that today's say nothing of what can run.
    check_nodes: bool = True


def object_name(batch_name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", batch_name.lower())


def job(batch: Batch, settings: KubernetesSettings) -> Object:
    metadata = _metadata(batch, settings)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": _FAILURE_RULES},
            "template": {"metadata": {"labels": metadata["labels"]}, "spec": _pod(batch, settings)},
        },
    }


def secret(batch: Batch, settings: KubernetesSettings) -> Object:
    """The named variables' values, which are kept out of the Job since many more people may read that."""
    values = enumerate(batch.variables[0].values())
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _metadata(batch, settings),
        "immutable": True,
        "data": {str(number): base64.b64encode(value.encode()).decode() for number, value in values},
    }


def claim_template(batch: Batch, settings: KubernetesSettings) -> Object:
    """Drivers name a device's model `productName`. A device that does not state what is asked for will not do."""
    attributes, capacity = "device.attributes[device.driver]", "device.capacity[device.driver]"
    wishes = []
    if models := batch.words["models"]:
        # As elsewhere, a100 is found in NVIDIA A100-SXM4-40GB, and a10 is not.
        names = "|".join("[^a-z0-9]*".join(re.findall("[a-z0-9]+", model.lower())) for model in models)
        pattern = f"(?i)(^|[^a-z0-9])({names})($|[^a-z0-9])"
        wishes.append(f'has({attributes}.productName) && {attributes}.productName.matches("{pattern}")')
    if batch.spec.gpu_mem:
        least = _quantity(int(batch.spec.gpu_mem * USABLE_MEMORY))
        wishes.append(f'has({capacity}.memory) && {capacity}.memory.compareTo(quantity("{least}")) >= 0')
    devices = _given(
        deviceClassName=settings.device_class,
        count=batch.spec.gpus,
        selectors=[{"cel": {"expression": wish}} for wish in wishes],
    )
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": _metadata(batch, settings),
        "spec": {"spec": {"devices": {"requests": [{"name": _CLAIM, "exactly": devices}]}}},
    }


def claims_devices(batch: Batch, settings: KubernetesSettings) -> bool:
    return bool(settings.device_class and batch.spec.gpus)


def _metadata(batch: Batch, settings: KubernetesSettings) -> Object:
    labels = {**settings.labels, MANAGED_BY: "gpuce"}
    return _given(name=object_name(batch.name), namespace=batch.words["namespace"], labels=labels)


def _pod(batch: Batch, settings: KubernetesSettings) -> Object:
    spec, models = batch.spec, batch.words["models"]
    claims = claims_devices(batch, settings)
    # A node with slices or shares of cards has the taint of its vendor's whole ones.
    taints = dict.fromkeys([settings.resource, settings.resource.partition("/")[0] + "/gpu"])
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    ours = _given(
        restartPolicy="Never",
        # The Job's own deadline would count the time in the queue, and delete the pod with its log.
        activeDeadlineSeconds=spec.time and math.ceil(spec.time),
        nodeSelector=constraint_pairs(spec.constraint),
        tolerations=tolerations if spec.gpus else None,
        resourceClaims=claims and [{"name": _CLAIM, "resourceClaimTemplateName": object_name(batch.name)}],
        containers=[_container(batch, settings)],
    )
    ours["terminationGracePeriodSeconds"] = math.ceil(spec.grace)
    # As process 1, a program with no handler for SIGTERM would ignore it.
    pod = _merged({"shareProcessNamespace": True, **settings.pod}, ours)
    if models and not claims:
        affinity: Object = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {}}}
        pod = _merged(pod, {"affinity": affinity})
        required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        wish = {"matchExpressions": [{"key": settings.model_label, "operator": "In", "values": models}]}
        # Terms are alternatives, so each of the site's must ask for the model.
        required["nodeSelectorTerms"] = [
            _merged(term, wish) for term in required.get("nodeSelectorTerms", [{}])
        ]
    return pod


def _container(batch: Batch, settings: KubernetesSettings) -> Object:
    spec, order, named = batch.spec, batch.orders[0], batch.variables[0]
    require_utf8([*order["command"], *named, *named.values()], "Kubernetes")
    own = own_variables(order, named) | _ANSWER_FILES
    if not spec.gpus:
        # CUDA's images ask for all of a node's GPUs unless they are told otherwise.
        own["NVIDIA_VISIBLE_DEVICES"] = "void"
    variables: list[Object] = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": object_name(batch.name), "key": str(number)}}}
        for number, name in enumerate(named)
        if name not in own
    ]
    claims = [{"name": _CLAIM}] if claims_devices(batch, settings) else []
    amounts = {
        settings.resource: 0 if claims else spec.gpus,
        "cpu": spec.cpus,
        "memory": spec.mem and _quantity(spec.mem),
    }
    # Kubernetes would expand $(NAME), and turns $$ into $.
    words = [word.replace("$", "$$") for word in [*filter(None, [spec.entrypoint]), *order["command"]]]
    ours = _given(
        name=CONTAINER,
        image=spec.image,
        **{"args" if spec.entrypoint is None else "command": words},
        terminationMessagePath=_ANSWER_FILES["GPUCE_RESULT"],
        terminationMessagePolicy="File",
        env=variables + [{"name": name, "value": value} for name, value in own.items()],
        resources=_given(requests=_given(**amounts), limits=_given(**amounts), claims=claims),
    )
    return _merged(settings.container, ours)


def _quantity(size: int) -> str:
    return f"{math.ceil(size / (1 << 20))}Mi"


def _given(**fields: Any) -> Object:
    return {key: value for key, value in fields.items() if value}


def _merged(site: Mapping[str, Any], ours: Mapping[str, Any]) -> Object:
    """Tables are merged and lists joined. Of two plain values, ours stands."""
    merged = dict(site)
    for key, value in ours.items():
        if isinstance(value, dict) and isinstance(site.get(key), dict):
            value = _merged(site[key], value)
        elif isinstance(value, list) and isinstance(site.get(key), list) and key not in ("command", "args"):
            value = [*site[key], *value]
        merged[key] = value
    return merged
