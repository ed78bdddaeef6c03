"""The accounts of a system daemon, as real Unix users meet them."""

import json
import sqlite3
from contextlib import closing

import psutil
import pytest

from gpuce.testing.driver import eventually
from tests.support import system
from tests.support.blah import BlahClient
from tests.support.service import Issuer, serving

pytestmark = pytest.mark.slow
TRUE = "--gpus", 0, "--", "true"


def publish(site, server):
    outcome = site.root.json("apel", "--site=S", "--records=jobs,summaries,sync", "--out=out")
    server.receive(site.root.folder / "out")
    return outcome


def readers(site):
    """The daemon's processes that read the accounts."""
    daemon, everything = site.root.daemon_pid(), psutil.process_iter(["ppid", "cmdline"])
    return [one for one in everything if one.info["ppid"] == daemon and "accounting.worker" in str(one.info)]


def test_users_of_a_system_daemon_see_their_own_usage_and_administrators_all(folder):
    with system.running(folder, '[system]\nadmins = ["sys"]\n') as running:
        one, other, admin = map(running.user, ["daemon", "bin", "sys"])
        for user in one, other:
            user("submit", "--wait", "--gpus", 0, "--", "true")

        def users(driver, *words):
            return sorted(row["user"] for row in driver.json("usage", "--by", "user,month", *words)["rows"])

        assert (users(one), users(one, "--user", "bin")) == (["daemon"], [])
        assert users(admin) == users(running.root) == ["bin", "daemon"]
        assert "only root" in one.refusal("apel", "--site", "S", "--out", "out")


def test_only_proven_subjects_and_chosen_vos_are_published(folder, server):
    issuer = Issuer(folder)
    ann = f"{issuer.url},ann"
    settings = '[system.vos]\ndteam = ["daemon"]\nphysics = ["sys"]\n[site.front_ends]\natlas = ["@bin"]\n'
    settings += issuer.settings('subjects = { ann = "games" }')
    with system.running(folder, settings) as site:
        member, front_end, other = map(site.user, ["daemon", "bin", "sys"])
        for user in member, front_end, other:
            with BlahClient(user.start("blahp")) as blah:
                blah.submit(f'Cmd = "/bin/true"; GPUNumber = 0; x509UserProxySubject = "{ann}"')
        site.root("wait", 1, 2, 3)
        assert "subject is ignored" in member.json("show", 1)["warnings"][0]
        with serving(other) as url:
            as_ann = {"env": {"GPUCE_SERVER": url, "BEARER_TOKEN": issuer.token("ann")}}
            assert other.json("ls", "--all", **as_ann) == []
            other("submit", "--wait", *TRUE, **as_ann)
            assert other.json("usage", **as_ann)["total"]["jobs"] == 1
        site.root("submit", "--wait", *TRUE)

        assert publish(site, server)["other_vos"] == {"physics": 1, "local": 1}
        assert server.rows("jobs", "LocalJobId", "VO", "GlobalUserName", "InfrastructureType") == [
            ("1", "dteam", None, "local"),
            ("2", "atlas", ann, "grid"),
            ("4", "dteam", ann, "grid"),
        ]
        site.root.configure(f'[site]\npublish_vos = ["physics"]\n{settings}')
        site.root("ls")  # Outside /etc, a file is the site's only once the daemon has read it.
        publish(site, server)
        assert ("3", None, "local") in server.rows(
            "jobs", "LocalJobId", "GlobalUserName", "InfrastructureType"
        )


def test_a_site_that_serves_no_vo_publishes_nothing_until_it_chooses(folder, server):
    with system.running(folder) as site:
        site.user("daemon")("submit", "--wait", *TRUE)
        assert "publish_vos" in site.root("apel", "--site=S", "--out=out").stderr
        assert not (site.root.folder / "out").exists()


def test_only_an_administrator_corrects_a_forged_run_and_it_spoils_nothing_meanwhile(folder, server):
    with system.running(folder, '[system]\nadmins = ["sys"]\n[site]\npublish_vos = ["local"]\n') as site:
        forger, other, admin = map(site.user, ["daemon", "bin", "sys"])
        for user in forger, other:
            user("submit", "--wait", *TRUE)
        site.stop()
        # As 0.1.1 stored a receipt that its owner had written.
        with closing(sqlite3.connect(next(site.state.rglob("store.db")))) as store, store:
            store.execute("UPDATE usage SET cpu_seconds = 1e12, devices = 1e300 WHERE user = 'daemon'")
        site.start()

        assert [run["user"] for run in publish(site, server)["held_back"]] == ["daemon"]
        assert server.rows("jobs", "LocalUserId") == [("bin",)]
        assert other.json("usage")["warnings"] == []
        assert "job 1 of daemon" in admin("usage").stderr and admin.json("usage")["total"]["gpu_hours"] == 0
        for words in ["--faulty"], [1, "--withdraw", "--reason=mine"]:
            assert "only an administrator" in forger.refusal("usage", "correct", *words)

        words = "--faulty", "--set=cpu_time=1s", "--set=gpus=0", "--reason=forged", "--json"
        (entry,) = json.loads(admin("usage", "correct", *words).stdout)["runs"]
        assert (entry["original"]["cpu_seconds"], entry["corrections"][0]["by"]) == (1e12, "sys")
        assert forger.json("usage")["total"]["jobs"] == 1
        assert not publish(site, server)["held_back"]
        assert ("daemon", 1) in server.rows("jobs", "LocalUserId", "CpuDuration")
        assert server.used("NumberOfJobs") == server.rows("sync", "NumberOfJobs") == [(2,)]


def test_reports_that_never_end_hold_up_only_their_own_user(folder):
    with system.running(folder) as site:
        greedy, other = site.user("daemon"), site.user("bin")
        site.root("usage", "correct", 1, "--withdraw", "--reason=none", status=2)
        # A report that has opened this file waits for its lock. Later ones do not find it.
        corrections = site.state / "accounting/corrections.db"
        with closing(sqlite3.connect(corrections)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
            asking = [greedy.start("usage")]
            (stuck,) = eventually(lambda: readers(site), "a report to start")
            eventually(lambda: str(corrections) in [file.path for file in stuck.open_files()], "it to wait")
            corrections.rename(corrections.with_suffix(".away"))
            asking += [greedy.start("usage") for _ in range(2)]
            other("submit", "--wait", *TRUE)
            assert other.json("usage")["total"]["jobs"] == 1
            assert readers(site) == [stuck] and [process.poll() for process in asking] == [None] * 3
        for process in asking:
            assert "no usage" in process.communicate()[0]


def test_glue_names_a_fault_in_the_settings_once(folder):
    with system.running(folder, '[site]\nname = "S"\n') as site:
        site.root.configure('[site]\nnmae = "S"\n')
        assert site.root("glue").stderr.count("nmae") == 1
