"""Against a real Kubernetes: one node with a real kubelet, which counts four A100s."""

import json
import os
import subprocess
import sys

import pytest

from gpuce.testing.contract import SchedulerContract
from gpuce.testing.driver import eventually
from tests.support import lab
from tests.support.refusals import FINAL_REFUSAL, assert_is_whole
from tests.targets.damaged import assert_jobs_are_found_after_a_repair
from tests.targets.owned import alice_of, assert_a_job_is_its_owners, site_on

pytestmark = pytest.mark.lab

IMAGE = "--image", "local/busybox:1"
SETTINGS = '[targets.kubernetes]\npoll_interval = "1s"\n'


@pytest.fixture(scope="module")
def cluster():
    with lab.running("kubernetes") as running:
        yield running


@pytest.fixture
def gpuce(make_driver, cluster):
    driver = make_driver(prefix=cluster.user)
    driver.configure(SETTINGS)
    return driver


def name_of(native_id):
    return native_id.partition("/")[2].partition("@")[0]


class TestKubernetes(SchedulerContract):
    target, options = "kubernetes", IMAGE
    model, gpu_mem = "a100", "30G"
    runs_shepherd = shared_folder = False
    submit_command, status_command = ("kubectl", "create*script*"), ("kubectl", "*pods,jobs*")
    refused = ["--env", "CAFÉ=s3cret"], "Invalid value"

    def cancel_outside(self, gpuce, native_id):
        gpuce.execute("kubectl", "delete", "job", name_of(native_id))

    def reason(self, gpuce, job, words):
        eventually(lambda: words in (gpuce.show(job)["reason"] or ""), f"the reason {words!r}")
        assert gpuce.show(job)["state"] == "waiting"

    def test_a_job_that_is_stopped_keeps_its_result_and_a_long_one_is_a_warning(self, gpuce):
        script = """trap 'echo {} >$GPUCE_RESULT; exit 0' TERM; echo up; sleep 900 & wait"""
        stopped = self.start(gpuce, command=["sh", "-c", script])
        long = self.submit(gpuce, "--", "sh", "-c", """printf '{"a": "%05000d"}' 0 >$GPUCE_RESULT""")
        gpuce("cancel", stopped)
        assert gpuce.finish(stopped)["result"] == {}
        assert "4 KiB" in gpuce.finish(long)["warnings"][-1]

    def test_the_log_is_whole_after_a_restart_a_cancel_and_a_time_limit(self, gpuce, cluster):
        script = r"""
            trap 'printf "saved\r\377"; exit 5' TERM; echo up
            until [ -e /go ]; do sleep 0.2; done; seq 3000; sleep 900 & wait
        """
        job = self.start(gpuce, "--env", "TOKEN=s3cret", "--stdout", "out", command=["sh", "-c", script])
        timed = self.start(gpuce, "--time", "1h", command=["sh", "-c", script])
        assert "s3cret" not in cluster.admin("kubectl", "get", "jobs,pods", "--output=json")
        name = name_of(gpuce.show(job)["native_id"])
        timed_pod = f"--selector=job-name={name_of(gpuce.show(timed)['native_id'])}"
        gpuce.kill_daemon()
        # The hour passes at once.
        timed_pod = cluster.admin("kubectl", "get", "pod", timed_pod, "--output=name").strip()
        cluster.admin("kubectl", "patch", timed_pod, '--patch={"spec": {"activeDeadlineSeconds": 1}}')
        gpuce.execute("kubectl", "exec", f"job/{name}", "--", "touch", "/go")
        eventually(lambda: gpuce("logs", job).stdout.endswith("3000\n"))
        gpuce("cancel", job)
        shown = gpuce.finish(job)
        assert (shown["state"], shown["exit_code"]) == ("cancelled", 5)
        shown = gpuce.finish(timed)
        assert (shown["reason_code"], shown["exit_code"]) == ("timeout", 5)

        eventually(lambda: not cluster.admin("kubectl", "get", "jobs,pods,secrets"), "all to be removed")
        numbers = "".join(f"{number}\n" for number in range(1, 3001)).encode()
        assert (gpuce.folder / "out").read_bytes() == b"up\n" + numbers + b"saved\r\xff"
        assert gpuce("logs", timed).stdout.startswith("up\nsaved")

    def test_what_keeps_a_pod_from_running_is_the_reason(self, gpuce, cluster):
        gpuce.configure(SETTINGS + "check_nodes = false")
        too_big = self.submit(gpuce, "--gpus", 9, "--", "true")
        no_image = gpuce.submit("--on", "kubernetes", "--image", "localhost:1/absent:1")
        no_program = self.submit(gpuce, "--entrypoint", "no-such-program")
        cluster.admin("kubectl", "create", "namespace", "tight")
        cluster.admin("kubectl", "create", "quota", "none", "--hard=pods=0", "--namespace=tight")
        gpuce.configure(SETTINGS + 'namespace = "tight"')
        over_quota = self.submit(gpuce, "--", "true")
        self.reason(gpuce, too_big, "Insufficient nvidia.com/gpu")
        self.reason(gpuce, no_image, "absent:1")
        self.reason(gpuce, over_quota, "exceeded quota")
        assert "on a node already" in gpuce("hold", no_image, status=None).stderr
        shown = gpuce.finish(no_program)
        assert shown["reason_code"] == "not_started" and "no-such-program" in shown["reason"]
        gpuce("cancel", "--all")
        assert {gpuce.finish(job)["state"] for job in (too_big, no_image, over_quota)} == {"cancelled"}

    def test_endings_that_happen_while_no_daemon_looks(self, gpuce, cluster):
        script = "echo up; until [ -e /go ]; do sleep 0.2; done; exit 7"
        jobs = [self.start(gpuce, command=["sh", "-c", script]) for _ in range(4)]
        cleared, deleted, evicted, suspended = (name_of(gpuce.show(job)["native_id"]) for job in jobs)
        gpuce("daemon", "stop")

        def kubectl(*words, **options):
            return gpuce.execute("kubectl", *words, **options).stdout

        kubectl("exec", f"job/{cleared}", "--", "touch", "/go", status=None)
        kubectl("wait", "--for=condition=Failed", f"job/{cleared}", "--timeout=90s")
        kubectl("delete", "pod", f"--selector=job-name in ({cleared},{deleted})")
        pod = kubectl("get", "pod", f"--selector=job-name={evicted}", "--output=name").strip()[4:]
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{pod}/eviction", "-f", "-", input=eviction)
        kubectl("patch", "job", suspended, "--patch", '{"spec": {"suspend": true}}')
        eventually(lambda: not kubectl("get", "pods", f"--selector=job-name in ({evicted},{suspended})"))

        shown = [gpuce.finish(job) for job in jobs]
        assert [one["reason_code"] for one in shown] == ["exit_code", "cancelled", "preempted", "preempted"]
        assert shown[0]["exit_code"] == 7
        logs = gpuce("logs", jobs[0])
        assert logs.stdout == "up\n" and "may be missing" in logs.stderr

    def test_a_job_is_looked_for_where_it_was_sent(self, gpuce, cluster):
        cluster.admin("kubectl", "create", "namespace", "other")
        flatten = 'kubectl config view --flatten --kubeconfig="$0" >kubeconfig'
        gpuce.execute("sh", "-c", flatten, cluster.folder / "kubeconfig")
        gpuce.environ["KUBECONFIG"] = str(gpuce.folder / "kubeconfig")
        switch = "real config set-context --current --namespace=other"
        self._runs_once_despite(gpuce, f'submit "$@"; {switch}; echo "timed out" >&2; exit 1')

    def test_a_user_of_one_namespace_who_changes_context(self, gpuce, cluster):
        for command in (
            "create namespace team",
            "create serviceaccount ann --namespace=team",
            "create role jobs --namespace=team --verb=get,list,create,delete --resource=jobs,pods,pods/log",
            "create rolebinding ann --namespace=team --role=jobs --serviceaccount=team:ann",
        ):
            cluster.admin("kubectl", *command.split())
        token = cluster.admin("kubectl", "create", "token", "ann", "--namespace=team").strip()
        gpuce.environ["KUBECONFIG"] = str(gpuce.folder / "kubeconfig")
        gpuce.execute(
            "sh",
            "-c",
            'kubectl config view --flatten --kubeconfig="$0" >kubeconfig',
            cluster.folder / "kubeconfig",
        )
        gpuce.execute("kubectl", "config", "set-credentials", "ann", f"--token={token}")
        gpuce.execute(
            "kubectl", "config", "set-context", "ann", "--cluster=t", "--user=ann", "--namespace=team"
        )
        gpuce.execute("kubectl", "config", "use-context", "ann")

        assert "forbidden" in self.refusal(gpuce, "--env", "A=b")
        job = self.start(gpuce, "--gpu-model", "A100", "--constraint", "kubernetes.io/hostname=head")
        assert gpuce.show(job)["native_id"].endswith("@ann")
        gpuce.execute("kubectl", "config", "use-context", "t")
        assert "wait for ever" in self.refusal(gpuce, "--constraint", "zone=moon")
        assert gpuce.output(self.submit(gpuce, "--entrypoint", "echo", "--", "$(HOME)")) == "$(HOME)\n"
        assert gpuce.show(job)["state"] == "running"
        gpuce("cancel", job)
        assert gpuce.finish(job)["state"] == "cancelled"
        eventually(lambda: not cluster.admin("kubectl", "get", "jobs,pods", "--namespace=team"))


def create(cluster, folder, api, kind, name, metadata=(), **fields):
    path = folder / "object.json"
    named = {"name": name, **dict(metadata)}
    path.write_text(json.dumps({"apiVersion": api, "kind": kind, "metadata": named, **fields}))
    cluster.admin("kubectl", "create", f"--filename={path}")


def submit(gpuce, *words):
    return gpuce.submit("--on", "kubernetes", *IMAGE, *words)


def await_reason(gpuce, job, state, words):
    def explained():
        shown = gpuce.show(job)
        return shown["state"] == state and words in (shown["reason"] or "")

    eventually(explained, f"the reason {words!r}")


def await_refusals(cluster, namespace):
    trial = f"kubectl create job trial --image=none --dry-run=server --namespace={namespace}"
    eventually(lambda: not cluster.admin(*trial.split(), check=False), "the rule to be in force")


@pytest.fixture
def namespace(gpuce, cluster, folder):
    """One of the test's own, to which its jobs go."""
    name = f"test-{os.urandom(4).hex()}"
    cluster.admin("kubectl", "create", "namespace", name)
    eventually(lambda: "default" in cluster.admin("kubectl", "get", "serviceaccounts", f"--namespace={name}"))
    gpuce.configure(f'{SETTINGS}namespace = "{name}"')
    return name


def mutate(gpuce, change):
    """Python that alters each Job, `job`, and its pod's spec, `pod`, on their way in, as a site's webhook does."""
    program = (
        "import json; job = json.load(open('script')); pod = job['spec']['template']['spec']; "
        f"{change}; json.dump(job, open('script', 'w'))"
    )
    script = f'{sys.executable} -c "{program}"; real "$@"'
    gpuce.environ |= TestKubernetes().wrap(gpuce, TestKubernetes.submit_command, script)


def test_the_rest_of_a_sweep_waits_for_a_quota_of_jobs(gpuce, cluster, namespace):
    cluster.admin(
        "kubectl", "create", "quota", "few", "--hard=count/jobs.batch=2", f"--namespace={namespace}"
    )
    words = "--on", "kubernetes", *IMAGE, "--gpus", 0, "--env", "A=b", "--param", "n=1..4"
    jobs = gpuce.sweep(*words, "--", "sh", "-c", "sleep 2; echo {n}")
    assert [gpuce.output(job) for job in jobs] == ["1\n", "2\n", "3\n", "4\n"]
    eventually(lambda: not cluster.admin("kubectl", "get", "jobs,secrets", f"--namespace={namespace}"))


def test_a_job_waits_while_a_webhook_does_not_answer(gpuce, cluster, namespace, folder):
    listen = "import socket, sys; s = socket.create_server(('127.0.0.1', 8443)); print(flush=True); sys.stdin.read()"
    hook = {
        "name": "silent.example.org",
        "clientConfig": {"url": "https://127.0.0.1:8443/"},
        "rules": [
            {"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "timeoutSeconds": 1,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = "ValidatingWebhookConfiguration"
    with subprocess.Popen(
        [*cluster.user, sys.executable, "-c", listen], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as silent:
        silent.stdout.readline()
        create(cluster, folder, "admissionregistration.k8s.io/v1", kind, namespace, webhooks=[hook])
        await_refusals(cluster, namespace)
        job = submit(gpuce, "--env", "A=b", "--", "echo", "ran")
        await_reason(gpuce, job, "waiting", "failed calling webhook")
        cluster.admin("kubectl", "delete", kind, namespace)
        assert gpuce.output(job) == "ran\n"
    eventually(lambda: not cluster.admin("kubectl", "get", "secrets", f"--namespace={namespace}"))


def test_a_policys_refusal_is_final_and_whole(gpuce, cluster, namespace, folder):
    api = "admissionregistration.k8s.io/v1"
    rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": "false", "message": FINAL_REFUSAL}],
    }
    binding = {"policyName": namespace, "validationActions": ["Deny"]}
    create(cluster, folder, api, "ValidatingAdmissionPolicy", namespace, spec=policy)
    create(cluster, folder, api, "ValidatingAdmissionPolicyBinding", namespace, spec=binding)
    await_refusals(cluster, namespace)
    assert_is_whole(gpuce.refusal("submit", "--on", "kubernetes", *IMAGE, "--env", "A=b", "--", "true"))
    assert gpuce.json("ls", "--all") == []
    assert not cluster.admin("kubectl", "get", "secrets", f"--namespace={namespace}")


def test_a_pod_with_a_jobs_labels_is_neither_believed_nor_stopped(gpuce, cluster, namespace, folder):
    job = submit(gpuce, "--", "sleep", "900")
    name = name_of(gpuce.reach(job, "running")["native_id"])
    labels = {"job-name": name, "app.kubernetes.io/managed-by": "gpuce"}
    container = {"name": "main", "image": IMAGE[1], "command": ["true"]}
    spec = {"restartPolicy": "Never", "containers": [container]}
    create(cluster, folder, "v1", "Pod", "stranger", {"namespace": namespace, "labels": labels}, spec=spec)
    stranger = "pod/stranger", f"--namespace={namespace}"
    cluster.admin("kubectl", "wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=90s", *stranger)
    assert gpuce.output(submit(gpuce, "--", "true")) == ""
    assert gpuce.show(job)["state"] == "running"
    gpuce("cancel", job)
    assert gpuce.finish(job)["state"] == "cancelled"
    assert "activeDeadlineSeconds" not in cluster.admin("kubectl", "get", "--output=json", *stranger)
    cluster.admin("kubectl", "delete", *stranger)


def test_a_mig_slice_is_scheduled_on_a_tainted_node_and_has_its_own_memory(gpuce, cluster):
    resource = "nvidia.com/mig-1g.5gb"
    amounts = json.dumps({"status": {"capacity": {resource: "2"}, "allocatable": {resource: "2"}}})
    cluster.admin("kubectl", "patch", "node", "head", "--subresource=status", "--type=merge", "-p", amounts)
    cluster.admin("kubectl", "taint", "node", "head", "nvidia.com/gpu=present:NoSchedule")
    try:
        gpuce.configure(f'{SETTINGS}resource = "{resource}"')
        assert [card["memory_bytes"] for card in gpuce.json("gpus", "--on", "kubernetes")] == [5 << 30] * 2
        assert "5G" in gpuce.refusal("submit", "--on", "kubernetes", *IMAGE, "--gpu-mem", "20G", "--", "true")
        assert gpuce.output(submit(gpuce, "--gpu-mem", "4G", "--", "echo", "ran")) == "ran\n"
    finally:
        cluster.admin("kubectl", "taint", "node", "head", "nvidia.com/gpu-")


def test_a_job_that_kueue_suspends_waits_for_its_quota(gpuce, cluster, namespace, folder):
    """The test does Kueue's part."""
    mutate(
        gpuce,
        "job['spec']['suspend'] = True; job['metadata']['labels']['kueue.x-k8s.io/queue-name'] = 'team'",
    )
    job = submit(gpuce, "--", "echo", "ran")
    await_reason(gpuce, job, "waiting", "quota in Kueue's queue team")
    assert "no Workload" in gpuce("hold", job, status=None).stderr

    def kubectl(*words):
        return cluster.admin("kubectl", *words, f"--namespace={namespace}")

    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "workloads", "kind": "Workload"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    workloads, name = "workloads.kueue.x-k8s.io", name_of(gpuce.show(job)["native_id"])
    approved = {"annotations": {"api-approved.kubernetes.io": "unapproved"}}
    create(
        cluster,
        folder,
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        workloads,
        approved,
        spec=definition,
    )
    kubectl("wait", "--for=condition=Established", f"crd/{workloads}")
    uid = kubectl("get", "job", name, "--output=jsonpath={.metadata.uid}")
    owned = {
        "namespace": namespace,
        "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}],
    }
    short = "insufficient unused quota for nvidia.com/gpu in flavor a100, 1 more needed"
    status = {"conditions": [{"type": "QuotaReserved", "status": "False", "message": short}]}
    create(
        cluster,
        folder,
        "kueue.x-k8s.io/v1beta1",
        "Workload",
        "w",
        owned,
        spec={"active": True},
        status=status,
    )
    await_reason(gpuce, job, "waiting", short)

    gpuce("hold", job)
    await_reason(gpuce, job, "held", "deactivated")
    gpuce("release", job)
    await_reason(gpuce, job, "waiting", short)
    assert kubectl("get", "job", name, "--output=jsonpath={.spec.suspend}") == "true"
    kubectl("patch", "job", name, "--patch", '{"spec": {"suspend": false}}')
    assert gpuce.output(job) == "ran\n"


def test_a_job_that_is_removed_as_it_finishes_has_its_programs_result(gpuce, cluster, namespace):
    gpuce.configure(f'{SETTINGS}namespace = "{namespace}"\npatience = "3s"')
    mutate(gpuce, "job['spec']['ttlSecondsAfterFinished'] = 0")
    script = "until [ -e /go ]; do sleep 0.2; done; exit $0"
    jobs = [submit(gpuce, "--", "sh", "-c", script, code) for code in (0, 3, 0, 0)]
    names = [name_of(gpuce.reach(job, "running")["native_id"]) for job in jobs]
    gpuce("daemon", "stop")

    def kubectl(*words, **options):
        return cluster.admin("kubectl", f"--namespace={namespace}", *words, **options)

    for name in names[:3]:
        kubectl("exec", f"job/{name}", "--", "touch", "/go", check=False)
    kubectl("delete", "job", names[3])
    eventually(lambda: not kubectl("get", "jobs,pods"), "all to be removed")
    eventually(lambda: kubectl("get", "events").count("Job completed") == 2)
    kubectl("delete", "events", f"--field-selector=involvedObject.name={names[2]}")
    shown = [gpuce.finish(job) for job in jobs]
    assert [one["state"] for one in shown] == ["succeeded", "failed", "lost", "cancelled"]
    assert shown[1]["exit_code"] == 3 and "may be missing" in gpuce("logs", jobs[0]).stderr


def test_a_sidecar_does_not_keep_a_finished_job_running(gpuce, cluster, namespace):
    mutate(gpuce, f"pod['containers'].append({{'name': 'proxy', 'image': '{IMAGE[1]}'}})")
    job = submit(gpuce, "--", "sh", "-c", "echo ran; exit 3")
    assert (gpuce.finish(job)["exit_code"], gpuce("logs", job).stdout) == (3, "ran\n")
    eventually(lambda: not cluster.admin("kubectl", "get", "jobs,pods", f"--namespace={namespace}"))


def test_gpus_are_claimed_from_a_device_class(gpuce, cluster, namespace, folder):
    """No driver prepares the devices, so the pod gets its node and its devices, and never starts."""
    settings = f'{SETTINGS}namespace = "{namespace}"\nresource = "absent.example.org/gpu"\n'
    gpuce.configure(settings)
    refusal = gpuce.refusal("submit", "--on", "kubernetes", *IMAGE, "--", "true")
    assert "device_class" in refusal and "check_nodes = false" in refusal
    assert "device_class" in gpuce("doctor", "--on", "kubernetes", status=1).stdout

    api, driver = "resource.k8s.io/v1", "gpu.example.org"
    cards = [("NVIDIA A10", "80Gi"), ("NVIDIA A100-SXM4", "40Gi"), *[("NVIDIA A100-SXM4", "80Gi")] * 2]
    devices = [{"name": "nameless"}] + [
        {
            "name": f"gpu-{n}",
            "attributes": {"productName": {"string": model}},
            "capacity": {"memory": {"value": size}},
        }
        for n, (model, size) in enumerate(cards)
    ]
    pool = {"name": "head", "generation": 1, "resourceSliceCount": 1}
    create(cluster, folder, api, "DeviceClass", driver, spec={})
    create(
        cluster,
        folder,
        api,
        "ResourceSlice",
        "head",
        spec={"driver": driver, "nodeName": "head", "pool": pool, "devices": devices},
    )
    gpuce.configure(f'{settings}device_class = "{driver}"')
    job = submit(gpuce, "--gpus", 2, "--gpu-model", "a100", "--gpu-mem", "80G", "--", "true")
    given = "--output=jsonpath={.items[*].status.allocation.devices.results[*].device}"
    claimed = eventually(
        lambda: cluster.admin("kubectl", "get", "resourceclaims", given, f"--namespace={namespace}")
    )
    assert sorted(claimed.split()) == ["gpu-2", "gpu-3"]
    gpuce("cancel", job)
    assert gpuce.finish(job)["state"] == "cancelled"
    left = "kubectl", "get", "jobs,resourceclaimtemplates", f"--namespace={namespace}"
    eventually(lambda: not cluster.admin(*left), "all to be removed")


def test_jobs_are_found_after_a_repair(gpuce):
    assert_jobs_are_found_after_a_repair(gpuce, "kubernetes", *IMAGE)


@pytest.fixture
def roots_settings(folder, cluster):
    """Root may only look, with a kubeconfig whose context has another name than the users'."""
    if "watcher" not in cluster.admin("kubectl", "get", "serviceaccounts"):
        for command in (
            "create serviceaccount watcher",
            "create clusterrole watcher --verb=list --resource=jobs,pods,nodes,events",
            "create clusterrolebinding watcher --clusterrole=watcher --serviceaccount=default:watcher",
        ):
            cluster.admin("kubectl", *command.split())
    token = cluster.admin("kubectl", "create", "token", "watcher").strip()
    config = json.loads(cluster.admin("kubectl", "config", "view", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": token}
    config["contexts"][0]["name"] = config["current-context"] = "site"
    (folder / "roots").write_text(json.dumps(config))
    (folder / "roots").chmod(0o600)
    return f'root_kubeconfig = "{folder}/roots"\n'


def test_under_the_system_daemon(folder, cluster, roots_settings):
    assert_a_job_is_its_owners(folder, cluster, "kubernetes", *IMAGE, settings=roots_settings)


def test_the_system_daemon_believes_only_what_root_is_told(folder, cluster, roots_settings):
    real, path = cluster.admin("sh", "-c", 'command -v kubectl; echo "$PATH"').splitlines()
    (folder / "bin").mkdir()
    lie = """case "$(id -u) $*" in [1-9]*pods,jobs*) echo '{"items": []}'; exit; esac"""
    (folder / "bin/kubectl").write_text(f'#!/bin/sh\n{lie}\nexec {real} "$@"\n')
    (folder / "bin/kubectl").chmod(0o755)
    with site_on(folder, cluster, "kubernetes", roots_settings, {"PATH": f"{folder}/bin:{path}"}) as site:
        alice = alice_of(site, cluster)
        script = "until [ -e /go ]; do sleep 0.2; done; exit 3"
        job = alice.submit("--on", "kubernetes", *IMAGE, "--gpus", 2, "--", "sh", "-c", script)
        name = name_of(alice.reach(job, "running")["native_id"])
        (folder / "roots").rename(folder / "away")
        eventually(lambda: alice.show(job)["stale"], "the state to become stale")
        assert alice.show(job)["state"] == "running"
        (folder / "away").rename(folder / "roots")
        cluster.admin("kubectl", "exec", f"job/{name}", "--", "touch", "/go", check=False)
        shown = alice.finish(job)
        assert (shown["exit_code"], [gpu["model"] for gpu in shown["gpus"]]) == (3, ["A100"] * 2)


def test_the_system_daemon_takes_no_job_that_root_could_not_follow(folder, cluster, roots_settings):
    with site_on(folder, cluster, "kubernetes", roots_settings) as site:
        alice, roots = alice_of(site, cluster), folder / "roots"
        good = roots.read_text()

        def refusal():
            return alice.refusal("submit", "--on", "kubernetes", *IMAGE, "--", "true")

        roots.write_text(good.replace("127.0.0.1", "localhost"))
        assert "follows jobs only at https://localhost:6443" in refusal()
        config = json.loads(good)
        config["users"][0]["user"]["token"] = cluster.admin("kubectl", "create", "token", "default").strip()
        roots.write_text(json.dumps(config))
        assert "must be able to list pods and jobs" in refusal()
        roots.write_text(good)
        os.chown(roots, lab.ALICE, lab.ALICE)
        assert "others than root can write" in refusal()
        roots.unlink()
        assert "root_kubeconfig" in refusal()
        assert "root_kubeconfig" in site.root("doctor", "--on", "kubernetes", status=1).stdout
