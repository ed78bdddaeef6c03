"""Pool accounts: who gets which, and when one passes to someone else."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuce.model.errors import Refused
from gpuce.settings import Settings, convert
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import site as sites
from tests.support.site import POOL, bearing


@pytest.fixture
def site(folder, standin):
    with sites.running(folder, standin.environ) as site:
        yield site


def leases(site):
    return {one["account"]: one["subject"] or one["state"] for one in site.root.json("leases")}


def test_each_subject_keeps_an_account_that_no_other_can_read(site):
    ann, ben = site.issuer.token("ann"), site.issuer.token("ben")
    assert "no compute scope" in site.account_of("reader", scope="storage.read:/")
    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(site.account_of, ["ann"] * 6)) == {"pool01"}
    hers = site.run(ann, "id -un; readlink /proc/$$/fd/1").split()
    assert hers[0] == "pool01"
    his = site.run(ben, f"id -un; cat {hers[1]}")
    assert his.startswith("pool02\n") and "Permission denied" in his

    refused = site.get(site.issuer.token("cat"), "/me")
    assert refused.status_code == 503 and "no free account" in refused.text
    site.system.stop("KILL")
    site.system.start()
    assert [site.account_of(sub) for sub in ("ben", "ann")] == ["pool02", "pool01"]
    assert leases(site) == {"pool01": site.subject("ann"), "pool02": site.subject("ben")}
    assert "administrator" in site.user("alice").refusal("leases")
    assert "administrator" in site.user("alice").refusal("leases", "end", "pool01")


def test_one_account_is_shared_only_if_the_site_says_so(site):
    site.configure('account = "pool01"')
    assert site.account_of("ann") == "pool01" and "shared_accounts" in site.account_of("ben")
    site.configure('account = "pool02"', 'shared_accounts = ["pool02"]')
    for sub in "ann", "ben":
        assert site.run(site.issuer.token(sub), "id -un") == "pool02\n"

    # Their jobs are still there, so it goes to nobody alone. Nor does one that is for a named subject.
    site.configure('account = ["pool[02-03]", "nobody-here"]\nsubjects = { boss = "pool03" }')
    assert "no free account" in site.account_of("cat")
    assert site.account_of("boss") == "pool03"
    assert (leases(site)["pool02"], leases(site)["nobody-here"]) == ("uncleared", "missing")
    site.root("leases", "end", "pool02")
    assert site.account_of("cat") == "pool02"


def test_a_lease_ends_only_when_nothing_of_its_holder_is_left(site):
    site.configure('account = "pool01"')
    ann, uid = site.issuer.token("ann"), site.accounts.uids["pool01"]
    site.http.put("/uploads/u/data", headers=bearing(ann), content=b"hers").raise_for_status()
    job = site.start(ann, "echo hers >~/.profile; echo written; exec sleep 900")
    eventually(lambda: "written" in site.log(ann, job))
    assert "unfinished jobs" in site.root.refusal("leases", "end", "pool01")
    site.root("cancel", job)
    site.root.finish(job)
    left = site.accounts.home("pool01") / ".profile"
    assert str(left) in site.root.refusal("leases", "end", "pool01")
    left.unlink()
    with subprocess.Popen(
        [*needs.as_user(uid), "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as stray:
        os.write(stray.stdin.fileno(), b"x")
        stray.stdout.read(1)
        assert f"process {stray.pid}" in site.root.refusal("leases", "end", "pool01")
    assert "no free account" in site.account_of("ben")

    # As a batch job leaves it, where the site has a shared_folder.
    (export := site.system.folder / "export").mkdir()
    export.chmod(0o1777)
    site.user("pool01").execute("mkdir", "-p", export / "own/notes")
    (site.system.state / "exported").mkdir(exist_ok=True)
    (site.system.state / f"exported/{uid}").symlink_to(export / "own")

    site.root("leases", "end", "pool01")
    assert list(export.iterdir()) == []
    assert [path for path in site.system.state.rglob("*") if path.lstat().st_uid == uid] == []
    assert site.root.json("ls", "--all") == []
    assert site.account_of("ben") == "pool01" and "no free account" in site.account_of("ann")
    assert site.get(site.issuer.token("ben"), "/usage").json()["total"]["jobs"] == 0
    assert "no issuer maps" in site.root.refusal("leases", "end", "alice")


def test_a_lease_ends_over_an_untouched_skeleton_and_other_files_are_named_together(folder, standin):
    (skeleton := folder / "skel/.config").mkdir(parents=True)
    for name in ".bashrc", ".profile", ".logout", ".config/editor":
        (skeleton.parent / name).write_text("plain")
        (skeleton.parent / name).chmod(0o644)
    (skeleton.parent / ".link").symlink_to(".profile")
    with sites.running(folder, standin.environ) as site:
        site.root.execute(
            "nsenter", "-m", "-t", site.root.daemon_pid(), "mount", "--bind", skeleton.parent, "/etc/skel"
        )
        home, holder = site.accounts.home(site.account_of("ann")), site.user("pool01")
        fresh = f"cd {home}; umask 022; rm -rf .[a-z]* *; cp -RP {skeleton.parent}/. .; "
        holder.execute(
            "sh", "-c", fresh + "printf other >.bashrc; chmod o+w .logout; touch .config/new notes"
        )
        named = re.findall(f"'{home}/(.*?)'", site.root.refusal("leases", "end", "pool01"))
        assert named == [".bashrc", ".config", ".logout", "notes"]
        holder.execute("sh", "-c", fresh + "touch $(seq 20)")
        assert "and more" in site.root.refusal("leases", "end", "pool01")
        holder.execute("sh", "-c", fresh)
        assert site.root("leases", "end", "pool01").stdout == "ended the lease of pool01\n"
        assert leases(site)["pool01"] == "free"


def test_an_account_stays_closed_when_it_is_taken_out_of_the_settings(site):
    assert site.account_of("ann") == "pool01"
    site.configure(POOL.replace("01-", "02-"))
    assert "issuer's users" in site.user("pool01").refusal("token", "create")


def test_a_login_that_was_mapped_is_given_back_with_its_jobs_and_files(site):
    alice = site.user("alice")
    alice.finish(job := alice.submit("--", "touch", own := site.accounts.home("alice") / "thesis"))
    site.configure('subjects = { ann = "alice" }')
    remote = site.start(site.issuer.token("ann"))
    site.configure(POOL)
    assert "leases end alice" in alice.refusal("ls")
    assert "unfinished jobs" in site.root.refusal("leases", "end", "alice")
    site.root("cancel", remote)
    site.root.finish(remote)
    site.root("leases", "end", "alice")
    assert alice.show(job)["state"] == "succeeded" and own.exists()

    site.configure('account = "alice"')
    assert "no free account" in site.account_of("ben")


def serve_settings(account, **serve):
    issuer = {"url": "https://issuer.example", "audience": ["ce"], "vo": "dteam", "account": account}
    return convert({"serve": {"issuers": [issuer], **serve}}, Settings).serve


def test_a_range_keeps_its_zeros():
    assert serve_settings(["a[08-10]x", "b"]).accounts == {"a08x", "a09x", "a10x", "b"}


@pytest.mark.parametrize("account", ["a[3-1]", "a[1-99999]", "a[1-", "a b", [""]])
def test_a_bad_pool_is_refused(account):
    with pytest.raises(Refused, match="range"):
        serve_settings(account)


def test_a_misspelt_shared_account_is_refused():
    with pytest.raises(Refused, match="no issuer maps"):
        serve_settings("pool01", shared_accounts=["pol01"])
