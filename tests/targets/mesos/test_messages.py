"""Mesos's messages, read and written purely."""

import json

import pytest

from gpuce.model.errors import GpuceError, Refused
from gpuce.targets.mesos import offers, tasks
from gpuce.targets.mesos.api import RecordReader, master_urls
from gpuce.targets.mesos.settings import MesosSettings
from tests.support import needs


@pytest.mark.parametrize("chunk", [1, 2, 7, 326, 1 << 20])
def test_a_recorded_stream_gives_the_same_records_however_it_is_cut(chunk):
    stream, reader = needs.public("mesos/scheduler-events.recordio.bin").read_bytes(), RecordReader()
    records = [
        one for start in range(0, len(stream), chunk) for one in reader.feed(stream[start : start + chunk])
    ]
    assert len(records) == 42
    assert b"".join(b"%d\n%s" % (len(record), record) for record in records) == stream


@pytest.mark.parametrize("stream", [b"<html>", b"\n", b"-1\n", b"2\n{}{}", b"9" * 12])
def test_other_streams_are_refused_at_once(stream):
    with pytest.raises(GpuceError, match="RecordIO"):
        RecordReader().feed(stream)


def test_recorded_agents_have_only_what_the_role_may_use():
    state = json.loads(needs.public("mesos/master-state.1.5.json").read_text())

    def read(role, wishes):
        nodes = offers.nodes(state, MesosSettings(role=role), wishes)
        return [(node.name, node.cpus, node.memory_bytes >> 20, len(node.cards), node.down) for node in nodes]

    assert read("*", {}) == [("10.0.0.157", 4, 15026, 0, None), ("10.0.6.133", 0, 0, 0, None)]
    assert read("slave_public/web", {"public_ip": ["true"]}) == [("10.0.6.133", 4, 15026, 0, None)]


def test_a_task_takes_each_resource_under_the_role_that_it_was_offered_with():
    def resource(name, value, role="*", **fields):
        return {**offers.scalar(name, value), "role": role, "allocation_info": {"role": "lab"}, **fields}

    offer = offers.Offer(
        {
            "id": {"value": "o"},
            "agent_id": {"value": "s"},
            "hostname": "n1",
            "url": {"scheme": "http", "address": {"ip": "::1", "port": 5051}},
            "resources": [
                *(resource("gpus", 3), resource("gpus", 1, "lab"), resource("gpus", 8, revocable={})),
                *(resource("cpus", 0.7, "lab"), resource("cpus", 1.3)),
            ],
        }
    )
    assert offer.url == "http://[::1]:5051"
    assert offer.take({"gpus": 5}, {}) is None and offer.take({"gpus": 1}, {"gpu_model": ["A100"]}) is None
    assert offer.take({"gpus": 2, "cpus": 1}, {}) == [
        *(resource("gpus", 1, "lab"), resource("cpus", 0.7, "lab")),
        *(resource("gpus", 1), resource("cpus", 0.3)),
    ]
    assert offer.take({"gpus": 2, "cpus": 1}, {}) == [resource("gpus", 2), resource("cpus", 1)]
    assert offer.take({"gpus": 1}, {}) is None


@pytest.mark.parametrize(
    ("state", "reason", "message", "expected"),
    [
        ("FINISHED", "", "Command exited with status 0", (0, None, None)),
        ("FAILED", "", "Command exited with status 3", (3, None, None)),
        ("FAILED", "", "Command terminated with signal Segmentation fault (core dumped)", (None, 11, None)),
        (
            "FAILED",
            "MAX_COMPLETION_TIME_REACHED",
            "Command terminated with signal Killed",
            (None, 9, "timeout"),
        ),
        ("FAILED", "CONTAINER_LIMITATION_MEMORY", "Memory limit exceeded", (None, None, "oom")),
        ("FAILED", "CONTAINER_LAUNCH_FAILED", "Failed to launch container", (None, None, "not_started")),
        ("FAILED", "EXECUTOR_TERMINATED", "Executor terminated", (None, None, "failed")),
        ("KILLED", "", "Command exited with status 0", (0, None, "cancelled")),
        ("ERROR", "TASK_UNAUTHORIZED", "Not authorized to launch as user 'root'", (None, None, "refused")),
        ("GONE", "RECONCILIATION", "Reconciliation: Task is unknown to the agent", (None, None, "lost")),
    ],
)
def test_an_ending_is_read_from_the_executors_sentence(state, reason, message, expected):
    receipt = tasks.ending({"state": f"TASK_{state}", "reason": f"REASON_{reason}", "message": message})
    assert (receipt.get("exit_code"), receipt.get("signal"), receipt.get("cause")) == expected
    assert "cause" not in receipt or message in receipt["message"]


def test_masters_addresses():
    assert master_urls(" a, https://b:8443/ [::1]") == [
        "http://a:5050",
        "https://b:8443",
        "http://[::1]:5050",
    ]
    for address in "zk://a:2181/mesos", "ann:s3cret@a", "a:port", ",":
        with pytest.raises(Refused, match="HOST:PORT") as refusal:
            master_urls(address)
        assert "s3cret" not in str(refusal.value)
