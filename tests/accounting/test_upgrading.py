"""Accounts that 0.1.1 stored and published, with whatever their jobs' owners said."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpuce.accounting.apel.records import job_record, message
from gpuce.settings.site import SiteSettings
from gpuce.store.accounts.files import accounts_path

SITE = SiteSettings(name="S")


def as_released(run):
    return job_record(run, SITE) | {"InfrastructureType": "grid" if run.subject or run.vo else "local"}


def note_as_published(accounts, runs, months=()):
    (accounts.folder / "state/accounting").mkdir(parents=True)
    with closing(sqlite3.connect(accounts_path(accounts.home, "published"))) as published, published:
        published.executescript((Path(__file__).parent / "formats/published-1.sql").read_text())
        rows = [(run.system, run.native_id, run.started_at, run.ended_at) for run in runs]
        published.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, 'S', 'jobs', 'own')", rows)
        published.executemany(
            "INSERT INTO months VALUES ('S', 'summaries', ?, 'x')", [[name] for name in months]
        )


@pytest.mark.parametrize(
    "spoilt", [{"cpu_seconds": 1e12}, {"queue": "q" * 101}, {"host_memory_bytes": 3 << 40}]
)
def test_jobs_that_were_lost_with_a_rejected_message_are_sent_again(accounts, deliver, server, spoilt):
    runs = accounts.run(1), accounts.run(2, **spoilt), accounts.run(3)
    accounts.own(*runs)
    note_as_published(accounts, runs)
    assert "sent again" in str(deliver()["warnings"])
    stored = {job for (job,) in server.rows("jobs", "LocalJobId")}
    assert stored == ({"1", "3"} if "cpu_seconds" in spoilt else {"1", "2", "3"})
    assert server.rows("sync", "NumberOfJobs") == [(len(stored),)]
    assert deliver()["messages"] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root keeps a system daemon's accounts")
def test_old_subjects_are_withheld_until_someone_vouches_and_no_summary_counts_twice(
    accounts, deliver, server, monkeypatch
):
    monkeypatch.setenv("GPUCE_SYSTEM", os.environ["GPUCE_HOME"])
    monkeypatch.delenv("GPUCE_HOME")
    accounts.settings.write_text('[site.front_ends]\natlas = ["bin"]\n')
    runs = [
        accounts.run(1, user="daemon", vo="atlas", subject="/CN=Claimed"),
        accounts.run(2, user="bin", vo="atlas", subject="/CN=Given"),
        accounts.run(3, user="sys", vo="cms"),
    ]
    accounts.own(*runs)
    note_as_published(accounts, [], ["2025-01"])
    for job in map(as_released, runs):
        summary = {"Month": 1, "Year": 2025, "NumberOfJobs": 1, "WallDuration": 3600, "CpuDuration": 0}
        names = "Site SubmitHost GlobalUserName VO VOGroup VORole InfrastructureType NodeCount Processors"
        names += " ServiceLevelType ServiceLevel"
        server.load(message("summaries", [summary | {name: job[name] for name in names.split()}]))

    def identities():
        return set(server.used("VO", "GlobalUserName", "InfrastructureType", "NumberOfJobs"))

    others = {("atlas", "/CN=Given", "grid", 1), ("cms", None, "grid", 1)}
    assert "subject of 1 job of daemon" in str(deliver()["warnings"])
    assert identities() == others | {("atlas", None, "local", 1)}
    assert server.rows("jobs", "LocalJobId", "GlobalUserName") == [("1", None), ("2", "/CN=Given")]
    accounts("usage", "correct", "--user=daemon", "--all", "--verify-subject", "--reason=came with a token")
    assert "subject" not in str(deliver()["warnings"])
    assert identities() == others | {("atlas", "/CN=Claimed", "grid", 1)}
    assert server.rows("jobs", "GlobalUserName") == [("/CN=Claimed",), ("/CN=Given",)]


def test_a_vo_that_is_no_longer_published_keeps_what_the_server_has(accounts, deliver, server):
    accounts.own(accounts.run(1, vo="atlas"), accounts.run(2, vo="cms"))
    deliver()
    accounts.settings.write_text('[site]\npublish_vos = ["atlas"]\n')
    accounts.own(accounts.run(3, vo="atlas"), accounts.run(4, vo="cms"))
    assert deliver()["other_vos"] == {"cms": 2}
    assert sorted(server.used("VO", "NumberOfJobs")) == [("atlas", 2), ("cms", 1)]
    assert server.rows("sync", "NumberOfJobs") == [(3,)] and len(server.rows("jobs")) == 3
