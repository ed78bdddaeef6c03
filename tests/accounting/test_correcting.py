import json
from datetime import UTC, datetime, timedelta

import pytest

from gpuce.store.accounts.corrections import read_corrections
from gpuce.testing.driver import Driver
from tests.support.apel import send
from tests.support.terminal import lines_on_terminal

JANUARY, FEBRUARY = (2025, 1), (2025, 2)


@pytest.fixture
def correct(accounts):
    return lambda *words: accounts.json("usage", "correct", "--reason=a test", "--on=slurm", *words)


def hours(accounts, by="user"):
    return {row[by]: row["gpu_hours"] for row in accounts.json("usage", "--by", by)["rows"]}


@pytest.mark.parametrize("place", ["own", "imported"])
def test_reports_count_the_corrected_run_and_the_original_is_kept(accounts, correct, place):
    getattr(accounts, place)(accounts.run(1, hours=10, gpus=4, busy=0.5, kwh=4), accounts.run(2))
    correct(1, "--set", "time=5h", "--set", "user=bob")
    correct(1, "--set", "gpus=2")
    assert hours(accounts) == {"bob": 10, "alice": 1}
    (row,) = accounts.json("usage", "--user", "bob")["rows"]
    assert (row["used_gpu_hours"], row["energy_kwh"]) == (5, 1)
    (entry,) = accounts.json("usage", "correct", "--corrected")["runs"]
    assert (entry["original"]["user"], entry["original"]["gpus"]) == ("alice", 4)
    assert [(one["run"]["gpus"], one["reason"]) for one in entry["corrections"]] == [
        (4, "a test"),
        (2, "a test"),
    ]
    assert correct(1, "--set", "gpus=2")["changed"] == 0
    correct(1, "--withdraw")
    assert hours(accounts) == {"alice": 1}
    assert "withdrawn by" in accounts("usage", "correct", 1).out
    correct(1, "--restore")
    assert hours(accounts) == {"alice": 41}


def test_a_users_report_needs_only_the_corrections_of_runs_that_were_ever_theirs(accounts, correct):
    accounts.own(accounts.run(1), accounts.run(2, hours=2), accounts.run(3, hours=4, user="carol"))
    for words in (1, "--set=user=bob"), (1, "--set=user=zoë"), (3, "--set=gpus=2"):
        correct(*words)
    users = "alice", "bob", "zoë", "carol"
    assert [accounts.json("usage", "--user", user)["total"]["gpu_hours"] for user in users] == [2, 0, 1, 8]
    assert [one.original.native_id for one in read_corrections(accounts.home, "bob")] == ["1"]


def test_a_report_needs_only_the_corrections_of_runs_that_ever_reached_its_period(accounts, correct):
    june = "2025-06-15T10:00Z"
    accounts.own(
        accounts.run(1), accounts.run(2, hours=2), accounts.run(3, june, 4), accounts.run(4, june, 8)
    )
    correct(1, "--set=gpus=2")
    correct(2, f"--set=ended={june}", "--set=time=2h")
    correct(3, "--set=ended=2025-01-20T10:00Z", "--set=time=4h")
    assert accounts.json("usage", "--month", "2025-06")["total"]["gpu_hours"] == 10
    read = read_corrections(accounts.home, since=datetime(2025, 6, 1, tzinfo=UTC).timestamp())
    assert [one.original.native_id for one in read] == ["2", "3"]


def test_a_withdrawn_run_does_not_come_back_from_a_log(accounts, correct):
    accounts.own(accounts.run(1))
    accounts.imported(accounts.run(1, hours=1.01), accounts.run(2, utc_offset=0))
    assert correct("--user=alice", "--all", "--withdraw")["changed"] == 2
    accounts.imported(accounts.run(1), accounts.run(2, "2025-01-15T09:00Z", utc_offset=3600, cpus=4))
    assert hours(accounts) == {}


def test_a_withdrawn_run_does_not_come_back_with_a_change_to_many(accounts, correct):
    accounts.own(accounts.run(1), accounts.run(2, hours=10), accounts.run(3, cpu_seconds=1e12))
    correct(2, 3, "--all", "--withdraw")
    correct("--user=alice", "--all", "--set=vo=atlas")
    assert hours(accounts, "vo") == {"atlas": 1}
    assert (
        "--restore"
        in accounts("usage", "correct", 2, "--on=slurm", "--set=gpus=2", "--reason=r", status=2).err
    )


def test_a_correction_replaces_the_servers_records_even_outside_the_period(
    accounts, correct, deliver, server
):
    accounts.own(accounts.run(1, vo="atlas", cpu_seconds=900), accounts.run(2, "2025-01-16T10:00Z", vo="cms"))
    deliver()
    correct(1, "--set", "vo=cms", "--set", "cpu_time=1m")
    assert deliver("--since=1d")["records"] == {"jobs": 1, "summaries": 2, "sync": 0}
    assert server.rows("jobs", "LocalJobId", "VO", "CpuDuration") == [("1", "cms", 60), ("2", "cms", 0)]
    assert server.used("VO", "NumberOfJobs", "CpuDuration") == [("cms", 2, 60)]
    assert deliver()["messages"] == 0


def test_a_run_whose_end_moves_is_counted_once(accounts, correct, deliver, server):
    accounts.own(accounts.run(1, "2025-01-31T20:00Z", hours=10))
    deliver()
    for time, seconds, month in ("2h", 7200, JANUARY), ("3h", 10800, JANUARY), ("10h", 36000, FEBRUARY):
        correct(1, "--set", f"time={time}")
        deliver("--since=1d")
        assert [wall for (wall,) in server.rows("jobs", "WallDuration") if wall] == [seconds]
        assert server.used("Year", "Month", "WallDuration") == [(*month, seconds)]
        assert sum(count for (count,) in server.rows("sync", "NumberOfJobs")) == len(server.rows("jobs"))


@pytest.mark.parametrize("how", ["--withdraw", "--set=vo=private"])
def test_a_run_that_no_longer_counts_is_emptied_at_the_server(accounts, correct, deliver, server, how):
    accounts.settings.write_text('[site]\npublish_vos = ["atlas"]\n')
    accounts.own(accounts.run(1, vo="atlas", cpu_seconds=5))
    every = "--records=jobs,summaries,sync,accelerators"
    deliver(every)
    send(accelerators := accounts.folder / "outgoing/accelerators")
    correct(1, how)
    deliver(every)
    assert server.rows("jobs", "VO", "WallDuration", "CpuDuration") == [("atlas", 0, 0)]
    assert (server.used(), server.rows("sync", "NumberOfJobs")) == ([], [(1,)])
    ((record,),) = (json.loads(text)["UsageRecords"] for text in send(accelerators))
    assert (record["Count"], record["AvailableDuration"]) == (0, 0)
    assert deliver(every)["messages"] == 0
    correct(1, "--restore")
    deliver()
    assert server.rows("jobs", "WallDuration") == server.used("WallDuration") == [(3600,)]


def test_a_site_that_sends_only_summaries_counts_a_withdrawn_run_nowhere(accounts, correct, deliver, server):
    accounts.own(accounts.run(1))
    deliver("--records=summaries,sync")
    correct(1, "--withdraw")
    deliver("--records=summaries,sync")
    assert (server.used(), server.rows("sync", "NumberOfJobs")) == ([], [(0,)])


def test_a_faulty_run_is_published_once_it_is_corrected_and_never_if_it_is_withdrawn(
    accounts, correct, deliver, server
):
    accounts.own(accounts.run(1, cpu_seconds=1e12, ended_at=1e300), accounts.run(2, cpu_seconds="x"))
    assert len(deliver()["held_back"]) == 2
    refusal = accounts("usage", "correct", 1, "--on=slurm", "--set=time=1h", "--reason=r", status=2).err
    assert "nothing was changed" in refusal and "CPU time" in refusal
    correct(1, "--set=time=1h", "--set=cpu_time=")
    correct(2, "--withdraw")
    assert not deliver()["held_back"]
    assert server.rows("jobs", "LocalJobId", "WallDuration") == [("1", 3600)]
    assert server.rows("sync", "NumberOfJobs") == [(1,)]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--withdraw --reason=r", "which runs?"),
        ("1 --withdraw", "say why"),
        ("9 --withdraw --reason=r", "no run in the accounts matches"),
        ("--user=alice --withdraw --reason=r", "2 runs match"),
        ("1 --reason=r --set=gpu=1", "did you mean gpus"),
        ("1 --reason=r --set=gpus", "KEY=VALUE"),
        ("1 --reason=r --set=gpus=nan", "not a number"),
        ("1 --reason=r --set=cpus=1.5", "not a whole number"),
        ("1 --reason=r --set=user=", "needs a value"),
        ("1 --reason=r --set=ended=yesterday", "not a time"),
        ("1 --on=slurm --reason=r --set=ended=2024-01-01", "under 0 s"),
        ("1 --withdraw --reason=r", "With --on slurm it is job 1 of alice"),
    ],
)
def test_a_wrong_correction_is_refused_and_changes_nothing(accounts, words, complaint):
    accounts.own(accounts.run(1), accounts.run(2))
    assert complaint in accounts("usage", "correct", *words.split(), status=2).err
    assert accounts.json("usage", "correct", "--corrected")["found"] == 0


def test_a_run_cannot_be_made_to_end_in_the_future(accounts, correct, deliver):
    start = datetime.now(UTC) - timedelta(hours=2)
    accounts.own(accounts.run(1, start.isoformat()))
    for value in "time=5h", f"ended={start + timedelta(hours=5)}":
        words = "usage", "correct", 1, "--on=slurm", "--reason=r", "--set", value
        assert "would end in the future" in accounts(*words, status=2).err
    correct(1, "--set=time=5h", f"--set=ended={start + timedelta(hours=1)}")
    assert hours(accounts) == {"alice": 5} and not deliver()["held_back"]


def test_a_bare_id_changes_only_a_local_job(accounts):
    local = {"system": "local", "target": "local", "user": "bob"}
    accounts.own(accounts.run(1, **local), accounts.run(2, **local), accounts.run(2))
    withdraw = "usage", "correct", "--withdraw", "--reason=r"
    accounts(*withdraw, 1)
    assert "whose id" in accounts(*withdraw, 2, "--all", status=2).err
    assert hours(accounts) == {"alice": 1, "bob": 1}
    accounts(*withdraw, 2, "--on=local")
    assert hours(accounts) == {"alice": 1}


def test_a_narrow_terminal_cuts_nothing_off_a_run(accounts):
    subject = "https://iam.example.org/,0f8fad5b-d9cb-469f-a165-70867728950e"
    accounts.own(accounts.run(4711, user="dteam007", vo="dteam", subject=subject, cpu_seconds=4000.0))
    header, *lines = lines_on_terminal(Driver(accounts.folder, {"TZ": "UTC"}), "usage", "correct", 4711)
    assert header.startswith("ID-ON-TARGET") and max(map(len, lines)) <= 80
    assert {"2025-01-15T11:00:00", subject} <= set(" ".join(lines).split())
