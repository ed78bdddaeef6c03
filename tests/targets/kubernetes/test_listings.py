"""The parsers, on objects recorded from Kubernetes 1.34."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuce.targets.batch import Shell, Status, Tracked, Unreadable
from gpuce.targets.kubernetes import events, listings, logs
from gpuce.targets.kubernetes.kubectl import Place, items, locate
from gpuce.targets.kubernetes.logs import Bookmark, piece_after
from gpuce.targets.kubernetes.manifest import KubernetesSettings


def recorded(*kinds):
    lines = (Path(__file__).parent / "recorded.jsonl").read_text().splitlines()
    return [one for one in map(json.loads, lines) if one["kind"] in kinds]


def named(kind, prefix):
    return next(one for one in recorded(kind) if one["metadata"]["name"].startswith(prefix))


def test_each_recorded_job_has_its_state():
    found = listings.statuses(recorded("Pod", "Job"))
    assert {name: (one.state, one.cause, one.exit_code) for name, one in found.items()} == {
        "ok": ("ended", None, 0),
        "fails": ("ended", None, 3),
        "timeout": ("ended", "timeout", None),
        "run": ("running", None, None),
        "held": ("held", None, None),
        **dict.fromkeys(["noimage", "nomodel", "toomany"], ("waiting", None, None)),
    }
    assert "Insufficient nvidia.com/gpu" in found["toomany"].reason
    assert "ErrImageNeverPull" in found["noimage"].reason
    assert found["ok"].node == "head" and 0 < found["ok"].started_at <= found["ok"].ended_at


@pytest.mark.parametrize(
    ("pod", "container", "disruption", "cause"),
    [
        (None, "OOMKilled", None, "oom"),
        ("Evicted", "Error", None, "preempted"),
        ("DeadlineExceeded", "ContainerStatusUnknown", None, "timeout"),
        (None, "Error", "PreemptionByScheduler", "preempted"),
        (None, "Error", "DeletionByTaintManager", "node_failure"),
    ],
)
def test_what_ended_a_pod_is_the_cause(pod, container, disruption, cause):
    failed = named("Pod", "fails")
    failed["status"]["reason"] = pod or ""
    failed["status"]["containerStatuses"][0]["state"]["terminated"]["reason"] = container
    if disruption:
        failed["status"]["conditions"] = [
            {"type": "DisruptionTarget", "status": "True", "reason": disruption}
        ]
    assert listings.statuses([failed])["fails"].cause == cause


@pytest.mark.parametrize(
    ("deleted_at", "cause"), [("2000-01-01T00:00:00Z", "cancelled"), ("2100-01-01T00:00:00Z", None)]
)
def test_a_deletion_counts_only_if_it_came_before_the_end(deleted_at, cause):
    pod = named("Pod", "ok")
    pod["metadata"]["deletionTimestamp"] = deleted_at
    assert listings.statuses([pod, named("Job", "ok")])["ok"].cause == cause


def test_only_the_programs_own_termination_message_is_its_result():
    def ended(reason, message):
        pod = named("Pod", "fails")
        pod["status"]["containerStatuses"][0]["state"]["terminated"] |= {"reason": reason, "message": message}
        return listings.statuses([pod])["fails"]

    killed = ended("OOMKilled", '{"step": 7}')
    assert (killed.answer, killed.reason) == ({"result": {"step": 7}}, "OOMKilled")
    unstarted = ended("StartError", "no such file")
    assert (unstarted.answer, unstarted.reason) == (None, "StartError: no such file")
    assert "4 KiB" in ended("Error", "x" * 4094 + '"}').answer["warnings"][0]


def test_what_is_not_understood_is_no_ending():
    pod, job = named("Pod", "run"), named("Job", "run")
    pod["status"]["phase"] = "Hibernating"
    assert listings.statuses([pod, job])["run"].state == "unknown"
    job["status"]["failed"] = 1
    assert listings.statuses([job])["run"].state == "unknown"
    for listing in "", "Scheduled maintenance", "[]", '{"kind": "Status"}':
        with pytest.raises(Unreadable):
            items(listing)


def test_the_inventory_counts_the_gpus_of_pods_that_are_on_a_node():
    (listed,) = recorded("Node")
    (node,) = listings.nodes(
        [listed], [named("Pod", name) for name in ("ok", "toomany")], KubernetesSettings()
    )
    assert [(card.model, card.memory_bytes, card.state) for card in node.cards] == [
        ("A100", 40 << 30, "free")
    ] * 4
    assert (node.cpus, node.memory_bytes, node.down) == (2, 24681188 << 10, None)

    pod = named("Pod", "noimage")
    pod["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": "2"}
    listed["status"]["allocatable"]["nvidia.com/gpu"] = "3"
    listed["spec"]["unschedulable"] = True
    (node,) = listings.nodes([listed], [pod], KubernetesSettings())
    assert [card.state for card in node.cards] == ["allocated", "allocated", "free", "unhealthy"]
    assert "cordoned" in node.down


def test_quantities_and_ids():
    assert [listings.quantity(text) for text in ("2", "1500m", "1k", "2Gi", "1e3")] == [
        2,
        1.5,
        1000,
        2 << 30,
        1000,
    ]
    place = Place("admin@arn:aws:eks:cluster/gpu", "team")
    assert locate(place.native_id("train")) == (place, "train")


def stamp(number):
    return f"2027-01-15T10:00:{number:02}.000000001+01:00 ".encode()


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([b"a\n", b"\n", b"\r50%", b"\xff\n"])), max_size=20))
def test_a_log_read_in_pieces_is_copied_exactly_once(writes):
    """Lines may share a stamp, and the last may still be growing."""
    stamped, written, copied, bookmark, now = b"", b"", b"", Bookmark(), 0
    for later, text in writes:
        now += later
        stamped += (stamp(now) if written[-1:] in (b"", b"\n") else b"") + text
        written += text
        for _ in range(2):
            piece = piece_after(bookmark, stamped)
            copied, bookmark = copied + piece.text, piece.bookmark
            assert copied == written and not piece.after_gap


def test_a_rotated_or_removed_log_is_noticed():
    bookmark = piece_after(Bookmark(), stamp(1) + b"old\n").bookmark
    piece = piece_after(bookmark, stamp(9) + b"new\n")
    assert (piece.text, piece.after_gap) == (b"new\n", True)
    with pytest.raises(Unreadable, match="unable to retrieve"):
        piece_after(bookmark, b"unable to retrieve container logs for containerd://1")


def test_a_log_that_cannot_be_written_holds_up_the_ending_only_for_a_while(tmp_path):
    kubectl = tmp_path / "kubectl"
    kubectl.write_bytes(b"#!/bin/sh\necho " + stamp(1) + b"line\n")
    kubectl.chmod(0o755)
    shell = Shell({"PATH": f"{tmp_path}:/usr/bin:/bin"}, 60)
    paths = {"files": "job/1", "stdout": "kubectl/out", "stderr": "job/stderr"}
    order = {"append": False, **{key: str(tmp_path / path) for key, path in paths.items()}}
    attempt = Tracked("default/job", "/", 1, order, Status("ended", node="head", started_at=1))
    with pytest.raises(OSError):
        logs.copy(shell, attempt, patience=3600)
    logs.copy(shell, attempt, patience=0)
    assert "could not be copied" in (tmp_path / "job/stderr").read_text()


def test_a_mig_slices_label_comes_before_the_size_in_its_name():
    (listed,) = recorded("Node")
    resource = "nvidia.com/mig-1g.10gb"
    listed["status"]["allocatable"][resource] = "1"
    listed["metadata"]["labels"][f"{resource}.memory"] = "9728"
    (node,) = listings.nodes([listed], [], KubernetesSettings(resource=resource))
    assert [card.memory_bytes for card in node.cards] == [9728 << 20]


@pytest.mark.parametrize("phase", ["Pending", "Running", "Failed"])
@pytest.mark.parametrize(("deadline", "cause"), [(3600, None), (1, "timeout")])
def test_beside_a_sidecar_the_program_decides(phase, deadline, cause):
    pod = named("Pod", "ok")
    pod["spec"]["containers"].append({"name": "proxy"})
    pod["spec"]["activeDeadlineSeconds"] = deadline
    pod["status"] |= {"phase": phase, "startTime": "2027-01-01T00:00:00Z"}
    pod["status"]["reason"] = "DeadlineExceeded" if phase == "Failed" else ""
    pod["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"] = "2027-01-01T00:00:09Z"
    status = listings.statuses([pod])["ok"]
    assert (status.state, status.exit_code, status.cause) == ("ended", 0, cause)


@pytest.mark.parametrize(
    ("reasons", "cause"),
    [([], None), (["Started"], None), (["Started", "Killing"], "cancelled"), (["Suspended"], "cancelled")],
)
def test_a_removed_job_was_cancelled_only_if_its_events_show_that(reasons, cause):
    status = events.of_removed({reason: {} for reason in reasons})
    assert (status.state, status.exit_code, status.cause) == ("ended", None, cause)
