"""What Kubernetes is handed."""

import base64
import json

import msgspec
import pytest

from gpuce.targets.batch import Batch, JobSpec, Refused
from gpuce.targets.kubernetes import Kubernetes, manifest
from gpuce.targets.kubernetes.manifest import KubernetesSettings

DEFAULTS = KubernetesSettings()


def batch(settings=DEFAULTS, models=None, variables=None, **fields):
    spec = JobSpec(**{"image": "cuda:12", **fields})
    order = {"job": 7, "attempt": 2, "spec": msgspec.to_builtins(spec), "command": list(spec.command)}
    return Batch(
        name="My_run-.g0123456789abc",
        tag="g0123456789abc",
        spec=spec,
        words=Kubernetes(settings).resolve(None, spec, models),
        folder="/",
        orders=[order],
        variables=[variables or {}],
        settings=settings,
    )


def pod(settings=DEFAULTS, **options):
    return manifest.job(batch(settings, **options), settings)["spec"]["template"]["spec"]


def test_the_request_is_in_the_pod():
    made = pod(gpus=2, cpus=4, mem=8 << 30, time=90.5, grace=0, constraint="zone=a, disk=ssd")
    (container,) = made["containers"]
    amounts = {"nvidia.com/gpu": 2, "cpu": 4, "memory": "8192Mi"}
    assert container["resources"] == {"requests": amounts, "limits": amounts}
    assert (made["activeDeadlineSeconds"], made["terminationGracePeriodSeconds"]) == (91, 0)
    assert made["nodeSelector"] == {"zone": "a", "disk": "ssd"} and made["restartPolicy"] == "Never"
    assert {one["name"]: one["value"] for one in container["env"]} == {
        "GPUCE_JOB_ID": "7",
        "GPUCE_ATTEMPT": "2",
        "GPUCE_GPU_COUNT": "2",
        "GPUCE_RESULT": container["terminationMessagePath"],
        "GPUCE_DONE": "/dev/shm/gpuce.done",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "4",
    }
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in pod(gpus=0)["containers"][0]["env"]


@pytest.mark.parametrize(
    ("entrypoint", "command", "expected"),
    [
        (None, (), {}),
        (None, ("$(HOME)", "$$", ""), {"args": ["$$(HOME)", "$$$$", ""]}),
        ("python", ("a.py",), {"command": ["python", "a.py"]}),
        ("", ("ls", "-l"), {"command": ["ls", "-l"]}),
    ],
)
def test_the_command_follows_the_entry_point(entrypoint, command, expected):
    (container,) = pod(entrypoint=entrypoint, command=command)["containers"]
    assert {key: container[key] for key in ("command", "args") if key in container} == expected


def test_a_variables_value_is_only_in_the_secret():
    made = batch(variables={"TOKEN": "s3cret"})
    handover = Kubernetes(DEFAULTS).render(made)
    secret = manifest.secret(made, DEFAULTS)
    (encoded,) = secret["data"].values()
    assert base64.b64decode(encoded) == b"s3cret"
    assert "s3cret" not in repr(handover) and encoded not in handover.text
    assert (
        json.loads(handover.text)["metadata"]["name"] == secret["metadata"]["name"] == "my-run-g0123456789abc"
    )


def test_a_sites_settings_are_added_and_cannot_turn_reruns_on():
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]} for pool in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    site = {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}
    settings = KubernetesSettings(
        namespace="team",
        resource="amd.com/gpu",
        model_label="card",
        labels={"cost": "42"},
        pod={**site, "restartPolicy": "OnFailure", "tolerations": [{"key": "spot"}]},
        container={"resources": {"limits": {"rdma/ib": 1}}},
    )
    for _ in range(2):
        made = pod(settings, models=["MI300"])
        chosen = made["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
        assert [[one["values"] for one in term["matchExpressions"]] for term in chosen] == [
            [["a"], ["MI300"]],
            [["b"], ["MI300"]],
        ]
    assert made["restartPolicy"] == "Never"
    assert [one["key"] for one in made["tolerations"]] == ["spot", "amd.com/gpu"]
    assert made["containers"][0]["resources"]["limits"] == {"rdma/ib": 1, "amd.com/gpu": 1}
    metadata = manifest.job(batch(settings), settings)["metadata"]
    assert (metadata["namespace"], metadata["labels"]["cost"]) == ("team", "42")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": None}, "--image"),
        ({"stderr": "err"}, "one log"),
        ({"entrypoint": ""}, "nothing to run"),
        ({"constraint": "fast"}, "KEY=VALUE"),
        ({"command": ("\udcff",)}, "UTF-8"),
        ({"variables": {"A": "\udcff"}}, "UTF-8"),
    ],
)
def test_what_a_pod_cannot_do_is_refused(options, words):
    with pytest.raises(Refused, match=words):
        pod(**options)


def test_a_dry_run_needs_no_kubectl(make_driver):
    gpuce = make_driver({"PATH": "/nonexistent"})
    try:
        words = "--on", "kubernetes", "--image", "cuda:12", "--gpu-model", "A100"
        shown = gpuce("submit", *words, "--dry-run", "--", "true")
        assert json.loads(shown.stdout)["kind"] == "Job" and "A100" in shown.stdout
        assert "kubectl is not on your PATH" in gpuce.refusal("submit", *words, "--", "true")
    finally:
        del gpuce.environ["PATH"]
