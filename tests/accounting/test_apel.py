import json
import os
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from gpuce.accounting.apel import outbox
from gpuce.cli import main
from gpuce.model.usage import HeldDevices
from tests.support import needs
from tests.support.apel import parse, send

SUBJECT = "/DC=org/DC=example/CN=Test User"


@pytest.fixture
def out(accounts):
    return accounts.folder / "outgoing"


@pytest.fixture
def publish(accounts, out):
    def run(*words, status=0):
        return accounts("apel", "--site", "EXAMPLE-SITE", "--out", out, *words, status=status)

    return run


def records(out, layout="dirq"):
    return [record for text in send(out, layout) for record in parse(text)[1]]


def ids(out):
    return [record["LocalJobId"] for record in records(out)]


def test_a_job_record_says_what_apels_own_example_says(accounts, publish, out):
    header, (example,) = parse(needs.public("apel/job-v0.3.txt").read_text())
    accounts.settings.write_text(
        f'[site]\nhost = "ce.example.org"\nsubmit_host = "{example["SubmitHost"]}"\nbenchmark = 15.5\n'
    )
    facts = {"queue": "gpu", "user": "dteam001", "vo": "dteam", "subject": SUBJECT, "cpus": 4}
    accounts.own(
        accounts.run(4711, "2026-01-15T10:00Z", cpu_seconds=3400.4, host_memory_bytes=2048000 << 10, **facts)
    )
    publish()
    del example["MemoryVirtual"]
    example |= {"InfrastructureDescription": "APEL-GPUCE-SLURM", "ServiceLevelType": "hepscore23"}
    example |= {"VO": "dteam", "VOGroup": "/dteam", "VORole": "Role=NULL"}
    assert [parse(text) for text in send(out)] == [(header, [example])]
    assert not (out / "accelerators").exists()


@pytest.mark.parametrize("layout", outbox.LAYOUTS)
def test_each_job_is_published_once_in_messages_of_a_thousand(accounts, publish, out, layout):
    accounts.imported(*(accounts.run(n) for n in range(1001)))
    publish("--layout", layout)
    assert sorted(len(parse(text)[1]) for text in send(out, layout)) == [1, 1000]
    assert publish("--layout", layout).out == "nothing new to publish\n"
    # A requeued job has two records with one id, the second hard upon the first.
    accounts.imported(accounts.run(5, "2025-01-15T11:00:05Z"))
    publish("--layout", layout)
    assert [record["LocalJobId"] for record in records(out, layout)] == ["5"]
    assert not list(out.glob(".*"))


def test_a_job_that_was_published_from_a_log_is_not_published_again_as_gpuces_own(accounts, publish, out):
    accounts.imported(accounts.run(7, hours=1.01))
    publish()
    accounts.own(accounts.run(7), accounts.run(8))
    accounts.own(accounts.run(9, system="local"), instance=os.uname().nodename + "+8")
    accounts.imported(accounts.run(8, hours=1.01))
    publish()
    assert sorted(ids(out)) == ["7", "8"]


def test_a_period_can_be_published_again(accounts, publish, out):
    accounts.own(accounts.run(1, "2025-01-31T22:30Z"), accounts.run(2, "2025-01-31T23:30Z"))
    publish("--month=2025-02")
    assert ids(out) == ["2"]
    publish()
    assert ids(out) == ["1"]
    publish("--republish", "--until=2025-01")
    assert ids(out) == ["1"]
    publish()
    assert ids(out) == []


def test_summaries_and_sync_are_of_whole_months_and_sent_when_they_change(accounts, publish, out):
    accounts.settings.write_text('[site]\ndefault_vo = "home"\nhost = "ce"\n')
    accounts.own(
        accounts.run(1, "2025-01-02T00:00Z", cpu_seconds=10), accounts.run(2, hours=2, cpu_seconds=20)
    )
    accounts.imported(accounts.run(3, vo="atlas"), accounts.run(4, "2025-01-31T23:30Z"))
    publish("--records=summaries,sync", "--since=2025-01-10")
    messages = dict(map(parse, send(out)))
    keys = "Month", "VO", "NumberOfJobs", "WallDuration", "CpuDuration"
    summaries = {tuple(one[key] for key in keys): one for one in messages["APEL-summary-job-message: v0.2"]}
    assert set(summaries) == {
        ("1", "home", "2", "10800", "30"),
        ("1", "atlas", "1", "3600", "0"),
        ("2", "home", "1", "3600", "0"),
    }
    home = summaries["1", "home", "2", "10800", "30"]
    assert (home["EarliestEndTime"], home["LatestEndTime"]) == ("1735779600", "1736942400")
    assert messages["APEL-sync-message: v0.1"] == [
        {
            "Site": "EXAMPLE-SITE",
            "SubmitHost": "ce/slurm",
            "Month": month,
            "Year": "2025",
            "NumberOfJobs": count,
        }
        for month, count in [("1", "3"), ("2", "1")]
    ]
    accounts.own(accounts.run(5, "2025-02-10T00:00Z"))
    publish("--records=sync")
    assert [(one["Month"], one["NumberOfJobs"]) for one in records(out)] == [("2", "2")]


def test_accelerator_records_are_apart_by_month_and_model_and_meet_their_schema(accounts, publish, out):
    jsonschema = pytest.importorskip("jsonschema")
    held = HeldDevices("Tesla K20m", 2, "gpu", 8 * 3600, 2 * 3600), HeldDevices(None, 0.25, "mic")
    accounts.own(
        accounts.run(1, "2024-12-31T23:00Z", hours=4, holdings=held, subject=SUBJECT), accounts.run(2, gpus=0)
    )
    publish("--records", "jobs,accelerators")
    assert {(record["LocalJobId"], record["VO"]) for record in records(out)} == {
        ("1", "local"),
        ("2", "local"),
    }
    (message,) = map(json.loads, send(out / "accelerators"))
    jsonschema.validate(message, json.loads(needs.public("apel/accelerator-message.schema.json").read_text()))
    (example,) = json.loads(needs.public("apel/accelerator-v0.1.json").read_text())["UsageRecords"]
    assert all(record.keys() == example.keys() for record in message["UsageRecords"])
    keys = (
        "MeasurementYear",
        "MeasurementMonth",
        "Model",
        "Type",
        "Count",
        "AvailableDuration",
        "ActiveDuration",
    )
    assert [[record[key] for key in keys] for record in message["UsageRecords"]] == [
        [2024, 12, "Tesla K20m", "GPU", 2, 3600, 900],
        [2024, 12, "unknown", "Other", 0.25, 3600, None],
        [2025, 1, "Tesla K20m", "GPU", 2, 10800, 2700],
        [2025, 1, "unknown", "Other", 0.25, 10800, None],
    ]


def test_users_text_adds_no_field_and_no_record(accounts, publish, out):
    odd = "é\nWallDuration: 9\r\n%%%\u2028Site: X\x0b\udcff/Role=admin" + "x" * 300
    accounts.own(
        accounts.run(1, subject="s", queue="q"), accounts.run(odd, subject=odd, vo=odd, queue=odd, user=odd)
    )
    publish()
    plain, record = records(out)
    assert record.keys() == plain.keys()
    assert (record["Site"], record["WallDuration"]) == ("EXAMPLE-SITE", "3600")
    assert record["GlobalUserName"].startswith("\\xC3\\xA9\\x0AWallDuration: 9\\x0D\\x0A\\x25\\x25%")
    assert record["FQAN"].split("/")[2:] == ["Role=NULL", "Capability=NULL"]
    assert max(map(len, record.values())) <= 255


def test_a_job_from_the_future_is_held_back_and_reported(accounts, publish, out):
    accounts.own(accounts.run(1, (datetime.now(UTC) + timedelta(3)).isoformat()), accounts.run(2))
    assert "1 job held back" in publish("--records=jobs").err
    assert ids(out) == ["2"]


def test_a_kill_at_any_step_neither_loses_nor_repeats_a_job(accounts, publish, out):
    """Each round dies one step later than the last, and SSM empties the queue before the next run."""
    published, killed, step = [], True, 0
    while killed:
        step += 1
        accounts.imported(accounts.run(step))
        if (child := os.fork()) == 0:
            try:
                die_at(step)
                main(["apel", "--site=EXAMPLE-SITE", f"--out={out}", "--records=jobs,sync"])
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1] != 0
        published += records(out)
        publish("--records=jobs,sync")
        published += records(out)
        assert not list(out.glob(".*"))
    assert step > 15
    assert [one["LocalJobId"] for one in published if "LocalJobId" in one] == [
        str(n + 1) for n in range(step)
    ]
    assert [one["NumberOfJobs"] for one in published if "Month" in one] == [str(n + 1) for n in range(step)]


def die_at(step):
    """Just before this many changes to files, or to the record of what was published."""
    steps = iter(range(step - 1))

    def count():
        if next(steps, None) is None:
            os._exit(9)

    def connect(path, *arguments, real=sqlite3.connect, **options):
        connection = real(path, *arguments, **options)
        if str(path).endswith("published.db"):
            connection.set_trace_callback(lambda sql: sql.startswith("SELECT") or count())
        return connection

    def counting(real):
        return lambda *arguments: count() or real(*arguments)

    sqlite3.connect = connect
    os.fsync, os.rename, os.mkdir = map(counting, [os.fsync, os.rename, os.mkdir])


def test_a_folder_that_cannot_be_written_loses_nothing(accounts, publish, out):
    accounts.own(accounts.run(1))
    out.write_text("in the way")
    assert "cannot write" in publish(status=1).err
    out.unlink()
    publish()
    assert ids(out) == ["1"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["apel"], "which site?"),
        (["apel", "--site", "A\nB: 1"], "not a site's name"),
        (["apel", "--site=S", "--records=job"], "did you mean jobs"),
        (["apel", "--site=S", "--records="], "choose from"),
        (["apel", "--site=S", "--republish"], "needs a period"),
        (["--pretend", 2, "apel", "--site=S"], "never published"),
    ],
)
def test_a_wrong_call_is_refused(accounts, out, words, complaint):
    assert complaint in accounts(*words, "--out", out, status=2).err


def test_the_sites_name_may_come_from_the_settings(accounts, out):
    accounts.settings.write_text('[site]\nname = "FROM-FILE"\n')
    accounts.own(accounts.run(1))
    outcome = accounts.json("apel", "--out", out)
    assert outcome["records"] == {"jobs": 1} and "set benchmark" in outcome["warnings"][0]
    (record,) = records(out)
    assert (record["Site"], record["ServiceLevel"]) == ("FROM-FILE", "1")


@pytest.mark.parametrize(("folder_mode", "mode"), [(0o755, 0o600), (0o775, 0o660), (0o777, 0o666)])
def test_only_those_who_may_take_a_message_can_read_its_subjects(accounts, publish, out, folder_mode, mode):
    accounts.own(accounts.run(1, subject=SUBJECT))
    out.mkdir()
    out.chmod(folder_mode)
    owner = (1, 2) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(out, *owner)
    publish("--layout=directory")
    (status,) = (path.stat() for path in out.iterdir())
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owner, mode)


SENDER = """
import sys
from dirq.QueueSimple import QueueSimple
for queue in map(QueueSimple, sys.argv[1:]):
    for name in queue:
        assert queue.lock(name)
        print(len(queue.get(name)))
        queue.remove(name)
"""


@pytest.mark.parametrize(("owner", "mode"), [((1, 0), 0o700), ((0, 1), 0o770)])
def test_a_sender_that_was_given_the_folder_takes_roots_messages(accounts, folder, owner, mode):
    pytest.importorskip("dirq")
    as_sender = needs.as_user(1)
    (out := folder / "spool").mkdir()
    out.chmod(mode)
    os.chown(out, *owner)
    accounts.own(accounts.run(1))
    accounts("apel", "--site=S", "--records=jobs,accelerators", "--out", out)
    sizes = subprocess.check_output([*as_sender, sys.executable, "-c", SENDER, out, out / "accelerators"])
    assert len(sizes.split()) == 2 and not any(path.is_file() for path in out.rglob("*"))
