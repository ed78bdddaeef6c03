import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gpuce.home import Home
from gpuce.model.errors import GpuceError
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.accounts.files import accounts_path
from gpuce.store.accounts.imported import add_records, open_imported
from gpuce.store.usage import from_rows

RUN = RunUsage("slurm", "7", "slurm", "alice", 1000, 4600, holdings=(HeldDevices(None, 3),))


@pytest.fixture
def home(tmp_path):
    return Home({"GPUCE_HOME": str(tmp_path / "state")})


def kept(home):
    with open_imported(home) as connection:
        return list(from_rows(connection.execute("SELECT * FROM usage ORDER BY rowid")))


def test_a_run_is_kept_once_and_another_run_of_its_job_too(home):
    requeued = RUN._replace(started_at=5000, ended_at=6000)
    assert add_records(home, [RUN, RUN]) == (1, 1, 0)
    assert add_records(home, [RUN, requeued]) == (1, 1, 0)
    assert kept(home) == [RUN, requeued]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_the_richer_record_wins_and_the_other_fills_its_gaps(home, order, together):
    poor = RUN._replace(queue="gpu")
    rich = RUN._replace(
        user="unknown", cpu_seconds=9, holdings=(HeldDevices("a100", 2), HeldDevices("k20m", 2))
    )
    records = [poor, rich][::order]
    for some in [records] if together else [records[:1], records[1:]]:
        add_records(home, some)
    assert kept(home) == [rich._replace(user="alice", queue="gpu")]
    assert add_records(home, records) == (0, 2, 0)


def test_a_later_import_corrects_what_options_decided(home):
    add_records(home, [RUN._replace(holdings=(HeldDevices("a", 1), HeldDevices("b", 1)))])
    later = RUN._replace(target="cluster", holdings=(HeldDevices("a", 8),))
    assert add_records(home, [later]) == (0, 1, 1)
    assert kept(home) == [later]


def sacct(accounts, zone, *spans):
    log = accounts.folder / "log"
    log.write_text("JobID|Start|End|AllocTRES\n" + "".join(f"7|{span}|gres/gpu=2\n" for span in spans))
    return accounts("usage", "import", "--timezone", zone, log).out


def ends(accounts):
    return sorted(f"{datetime.fromtimestamp(run.ended_at, UTC):%H:%M}" for run in kept(accounts.home))


MORNING = "2025-01-15T09:00:00|2025-01-15T12:00:00"
# The same, as a cluster in Rome gives it in seconds.
IN_SECONDS = "1736928000|1736938800"


@pytest.mark.parametrize(
    ("span", "zone", "hours", "end"),
    [
        (MORNING, "UTC", 6, "12:00"),
        (MORNING, "Asia/Kathmandu", 6, "06:15"),
        ("2025-03-30T01:00:00|2025-03-30T04:00:00", "UTC", 6, "04:00"),
    ],
)
def test_a_log_that_is_read_again_in_another_zone_is_corrected(accounts, span, zone, hours, end):
    sacct(accounts, "Europe/Rome", span)
    assert sacct(accounts, zone, span) == "imported 0 GPU jobs and corrected 1\n"
    assert (accounts.json("usage")["total"]["gpu_hours"], ends(accounts)) == (hours, [end])


def test_times_in_seconds_correct_those_read_in_the_wrong_zone(accounts):
    sacct(accounts, "UTC", MORNING)
    sacct(accounts, "UTC", IN_SECONDS)
    assert ends(accounts) == ["11:00"]


def test_the_runs_of_a_job_that_recurs_every_hour_stay_apart(accounts):
    spans = [f"2025-01-15T{hour}:00:00|2025-01-15T{hour}:05:00" for hour in (10, 11, 12)]
    for span in spans:
        sacct(accounts, "Europe/Rome", span)
    assert ends(accounts) == ["09:05", "10:05", "11:05"]
    sacct(accounts, "UTC", *spans)
    assert ends(accounts) == ["10:05", "11:05", "12:05"]
    sacct(accounts, "Europe/Rome", *spans)
    sacct(accounts, "UTC", "1736942400|1736942700", "1736946000|1736946300")
    assert ends(accounts) == ["09:05", "10:05", "11:05", "12:05", "13:05"]


def test_a_corrected_job_is_not_published_twice_and_a_recurring_one_is(accounts):
    def published():
        return accounts.json("apel", "--site=S", "--records=jobs", "--out", accounts.folder / "out")[
            "records"
        ]["jobs"]

    sacct(accounts, "Europe/Rome", MORNING)
    assert published() == 1
    sacct(accounts, "UTC", MORNING)
    assert published() == 0
    sacct(accounts, "UTC", MORNING.replace("-15", "-16"))
    assert (published(), published()) == (1, 0)


def test_accounts_of_format_1_open_whole_and_can_be_corrected(accounts):
    (accounts.folder / "state/accounting").mkdir(parents=True)
    for name in "imported", "published":
        with closing(sqlite3.connect(accounts_path(accounts.home, name))) as connection:
            connection.executescript((Path(__file__).parent / f"formats/{name}-1.sql").read_text())
    assert (accounts.json("usage")["total"]["gpu_hours"], ends(accounts)) == (6, ["11:00"])
    sacct(accounts, "UTC", MORNING)
    assert (accounts.json("usage")["total"]["gpu_hours"], ends(accounts)) == (6, ["12:00"])
    assert kept(accounts.home)[0].user == "alice"
    sent = accounts.json("apel", "--site=S", "--records=jobs", "--out", accounts.folder / "out")
    assert sent["records"] == {"jobs": 0}


def test_bytes_that_are_not_utf8_are_spelt_out(home):
    add_records(home, [RUN._replace(user="zoë\udcff")])
    assert kept(home)[0].user == "zoë\\xff"


def test_a_newer_or_damaged_file_is_refused_and_left_alone(home):
    add_records(home, [RUN])
    path = accounts_path(home, "imported")
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(GpuceError, match="format 99"):
        add_records(home, [RUN])
    with open(path, "w") as file:
        file.write("x" * 4096)
    with pytest.raises(GpuceError, match="damaged"):
        add_records(home, [RUN])
