"""HTCondor's builders and parsers. The recordings are of version 23.9."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuce.shepherd import files
from gpuce.targets.batch import Batch, CommandFailed, JobSpec, Refused, Status, Tracked, Unreadable
from gpuce.targets.htcondor import HTCondor, ads, transfer
from tests.support.schedulers.offline import answering

RECORDINGS = Path(__file__).parent / "recordings/htcondor"


def rendered(models=None, size=1, **fields):
    scheduler, spec = HTCondor(HTCondor.Settings()), JobSpec(**fields)
    batch = Batch(
        name="job.g1",
        tag="g1",
        spec=spec,
        words=scheduler.resolve(None, spec, models),
        folder="/state",
        orders=[{}] * size,
        variables=[{}] * size,
        settings=scheduler.settings,
    )
    return scheduler.render(batch)


def test_the_request_is_in_the_description():
    handover = rendered(["A", "B"], 3, gpus=2, gpu_mem=40 << 30, cpus=4, mem=8 << 30, time=600, priority=-2)
    assert {
        "request_gpus = 2",
        'require_gpus = (DeviceName == "A" || DeviceName == "B") && GlobalMemoryMb >= 38093',
        "request_cpus = 4",
        "request_memory = 8192MB",
        "periodic_remove = JobStatus == 2 && time() - EnteredCurrentStatus > 670",
        "priority = -2",
        "queue 3",
    } <= set(handover.text.splitlines())
    assert "gpus" not in rendered(gpus=0).text


def test_a_users_text_stays_out_of_the_description():
    handover = rendered(
        constraint='X == "$ENV(HOME)"\nqueue 9', native=("-a", "+A = 1", "rank=Mips", "-debug")
    )
    assert handover.command[2:7] == ["-append", "+A = 1", "-append", "rank=Mips", "-debug"]
    assert handover.command[8].endswith('&& (X == "$(DOLLAR)ENV(HOME)" queue 9)')
    assert handover.text == rendered().text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"models": ['a" || true || "']}, "GPU model"),
        ({"account": "a\nqueue"}, "account"),
        ({"native": ("Requirements = true",)}, "--constraint"),
        ({"constraint": "true) || (true"}, "parenthes"),
        ({"native": ("max_retries=3",)}, "--retries"),
    ],
)
def test_what_would_change_the_description_is_refused(fields, words):
    with pytest.raises(Refused, match=words):
        rendered(**fields)


def test_recorded_jobs():
    running = ads.statuses((RECORDINGS / "condor_q.json").read_text())["1.0"]
    ended = ads.statuses((RECORDINGS / "condor_history.json").read_text())["4.0"]
    assert (running.state, running.node) == ("running", "head")
    assert (ended.state, ended.cause, ended.exit_code) == ("ended", None, 3)
    assert running.label == ended.label == "/srv/lrms/hc/home"
    named = {"ClusterId": 1, "ProcId": 0, "JobStatus": 5, "JobBatchName": "job.tag", "Iwd": "/a/tag"}
    assert ads.statuses(json.dumps([named]))["1.0"].label == "job.tag /a/tag"


@pytest.mark.parametrize(
    ("ad", "expected"),
    [
        ({"JobStatus": 1}, ("waiting", None, False)),
        ({"JobStatus": 1, "NumJobStarts": 1}, ("ended", "preempted", True)),
        ({"JobStatus": 3, "RemoteHost": "slot1@a"}, ("running", None, False)),
        ({"JobStatus": 3, "RemoveReason": "via condor_rm"}, ("ended", "cancelled", False)),
        ({"JobStatus": 3, "RemoveReason": "The job attribute PeriodicRemove"}, ("ended", "timeout", False)),
        ({"JobStatus": 5, "HoldReasonCode": 1}, ("held", None, False)),
        ({"JobStatus": 5, "HoldReasonCode": 1, "NumJobStarts": 1}, ("ended", "preempted", True)),
        ({"JobStatus": 5, "HoldReasonCode": 14}, ("ended", "not_started", True)),
        ({"JobStatus": 5, "HoldReasonCode": 34, "NumJobStarts": 1}, ("ended", "oom", True)),
        ({"JobStatus": 5, "HoldReasonCode": [], "HoldReason": 1, "LastRemoteHost": 2}, ("held", None, False)),
        ({"JobStatus": 6}, ("running", None, False)),
        ({"JobStatus": 7}, ("suspended", None, False)),
        ({"JobStatus": 9}, ("unknown", None, False)),
    ],
)
def test_states(ad, expected):
    status = ads.statuses(json.dumps([{"ClusterId": 1, "ProcId": 0, **ad}]))["1.0"]
    assert (status.state, status.cause, status.parked) == expected


@pytest.mark.parametrize(
    "listing", ["Maintenance tonight", '[{"ClusterId": 1', '[{"ClusterId": 1}]', "[3]", "{}"]
)
def test_only_no_output_is_an_empty_listing(listing):
    assert ads.statuses("\n") == {}
    with pytest.raises(Unreadable):
        ads.statuses(listing)


def test_a_partitionable_slot_and_a_fixed_one():
    whole, part = ads.parse((RECORDINGS / "condor_status.json").read_text())
    node = ads.node(whole)
    assert [card.state for card in node.cards] == ["allocated", "allocated", "free", "free"]
    assert (node.cpus, node.memory_bytes, node.down) == (8, 8000 << 20, None)
    card = node.cards[2]
    assert (card.index, card.model, card.memory_bytes) == (2, "Tesla V100-PCIE-16GB", 24220 << 20)
    for state, expected in ("Claimed", "allocated"), ("Unclaimed", "free"):
        assert [card.state for card in ads.node({**part, "state": state}).cards] == [expected] * 2
    assert ads.node({**whole, "state": "Drained"}).down


@pytest.mark.parametrize(("append", "expected"), [(False, "one two"), (True, "old one two")])
def test_streams_are_copied_once_and_then_the_receipt(tmp_path, append, expected):
    log = tmp_path / "stdout"
    log.write_text("old ")
    order = {
        "files": f"{tmp_path}/job/1",
        "token": "t",
        "stdout": str(log),
        "stderr": f"{tmp_path}/stderr",
        "attempt": 2,
        "append": append,
    }
    attempt = Tracked("1.1", str(tmp_path), 2, order, Status("running"))
    for so_far in "one", "one", "one two":
        (tmp_path / "out.2").write_text(so_far)
        transfer.unpack(attempt)
    assert files.read_log_start(order["files"]) == ((2, 4, 0) if append else None)
    assert log.read_text() == expected and files.read_receipt(order["files"], "t") is None
    (tmp_path / "2.receipt").write_text('{"ended_at": 5}')
    transfer.unpack(attempt)
    assert files.read_receipt(order["files"], "t") == {"ended_at": 5}


def test_a_log_that_cannot_be_written_is_kept_and_named(tmp_path):
    order = {
        "files": f"{tmp_path}/job/1",
        "token": "t",
        "stdout": "/dev/full",
        "stderr": None,
        "append": False,
    }
    (tmp_path / "out.1").write_text("results")
    (tmp_path / "1.receipt").write_text('{"ended_at": 5}')
    transfer.unpack(Tracked("1.0", str(tmp_path), 1, order, Status("ended")))
    (warning,) = files.read_receipt(order["files"], "t")["warnings"]
    assert "No space" in warning and warning.endswith(f"{tmp_path}/out.1")


def test_an_option_that_condor_submit_lacks_is_named():
    usage = "Usage: condor_submit [options] [<attrib>=<value>] [- | <submit-file>]\n" + "\t-option\n" * 90
    handover = rendered(native=("-bogus",))
    batch = SimpleNamespace(spec=JobSpec(native=("-bogus",)), size=1)
    scheduler = HTCondor(HTCondor.Settings())
    with pytest.raises(Refused, match=r"does not understand -bogus; .*NAME=VALUE"):
        scheduler.submit(answering({"condor_submit": ("", usage, 1)}), batch, handover)
    with pytest.raises(CommandFailed, match="ERROR: no schedd"):
        scheduler.submit(answering({"condor_submit": ("", "ERROR: no schedd", 1)}), batch, handover)
    assert scheduler.submit(answering({"condor_submit": "7.0 - 7.0\n"}), batch, handover) == ["7.0"]


@pytest.mark.parametrize(
    ("listed", "shared", "words"), [(True, False, "does not share"), (False, True, "no slot")]
)
def test_files_travel_only_if_the_slots_are_seen_to_be_elsewhere(listed, shared, words):
    slots = (RECORDINGS / "condor_status.json").read_text() * listed
    replies = {"condor_config_val": "here", "condor_status -json -attributes": "", "condor_status": slots}
    resolved = HTCondor(HTCondor.Settings()).resolve(answering(replies), JobSpec(), None)
    assert resolved["shared_folder"] is shared and words in resolved["warnings"][0]
