"""Handed jobs at a shared site's service: they work, and give their sender no more than any remote job does."""

import gzip
import io
import tarfile
from functools import partial

import pytest

from gpuce.model.attempt import PACKED_PROJECT
from tests.support import site as sites
from tests.support.travel import files_in, write


@pytest.fixture
def site(folder, standin):
    (folder / "site").mkdir()
    (folder / "site").chmod(0o777)
    with sites.running(folder / "site", standin.environ) as running:
        yield running


def state_folder(site, token):
    return site.post(token, "/handed/follow", {"keys": []}).json()["queue"]["folder"]


def batch_for(folder, key="key", options=None, sandbox=None, **job):
    one = {"id": 7, "attempts": 0, "params": {}, "line": None, "after": [], **job}
    return {
        "command": ["sh", "-c", "echo secret"],
        "options": {"key": key, **(options or {})},
        "sandbox": sandbox or {},
        "batch": {"folder": folder, "submission": 7, "sweep": False, "joined_logs": False, "jobs": [one]},
    }


def test_a_laptop_uses_it_with_an_issuers_token(site, laptop):
    url = str(site.http.base_url).removesuffix("/api/v1/")
    token = {"BEARER_TOKEN": site.issuer.token("ann")}
    laptop("ls")
    laptop("host", "add", "site", url, env=token)
    write(laptop.folder, {"in": "sent"})
    first = laptop.submit("--on", "site", "--", "sh", "-c", "id -un; cp in out; sleep 1")
    second = laptop.submit("--on", "site", "--after", first, "--", "echo", "next")
    assert [laptop.output(job) for job in (first, second)] == ["pool01\n", "next\n"]
    laptop("output", first)
    assert files_in(laptop.folder) == {"in": "sent", "out": "sent"}
    actions = [entry["action"] for entry in site.root.json("audit") if entry["subject"]]
    assert (actions.count("submit"), actions.count("read"), actions.count("follow")) == (2, 1, 0)
    assert [(row["user"], row["jobs"]) for row in site.root.json("usage")["rows"]] == [("pool01", 2)]


def test_it_opens_nothing_of_others_and_no_path_of_the_site(site, folder):
    site.configure('account = "pool01"', 'shared_accounts = ["pool01"]')
    ann, ben = site.issuer.token("ann"), site.issuer.token("ben")
    handed = partial(batch_for, state_folder(site, ann))
    site.root.finish(ended := site.post(ann, "/jobs", handed()).json()["id"])
    site.root("drain", "local")
    waiting = site.post(ann, "/jobs", handed("waiting")).json()["id"]
    asked = {"keys": ["key"], "jobs": [{"id": ended, "attempts": 0, "stdout": 0, "stderr": 1 << 70}]}
    assert site.post(ann, "/handed/follow", asked).json()["jobs"][0]["attempt"]["stdout"]["end"] == 7
    news = site.post(ben, "/handed/follow", asked).json()
    assert (news["batches"], news["jobs"]) == ({}, [])
    assert site.post(ben, "/handed/give-back", {"ids": [str(waiting)]}).json() == []
    reading = site.issuer.token("ann", scope="compute.read")
    assert site.post(reading, "/handed/give-back", {"ids": [str(waiting)]}).status_code == 403
    assert site.post(ann, "/handed/give-back", {"ids": [str(ended), str(waiting)]}).json() == [str(waiting)]
    site.root("undrain", "local")
    assert site.post(reading, "/handed/settle", {"key": "key"}).status_code == 403
    assert [site.post(who, "/handed/settle", {"key": "key"}).json()["id"] for who in (ben, ann)] == [
        None,
        ended,
    ]
    assert site.post(ann, "/handed/follow", {**asked, "jobs": asked["jobs"] * 201}).status_code == 413

    for job, complaint in [
        (handed(), "a batch which is over"),
        (batch_for("another", "z"), "another login node"),
        (handed("a", after=[ended]), "there is no job"),
        (handed("b", {"stdout": "{to}/log"}, params={"to": "../.."}), "lead out"),
        (handed("c", id=10**30), "18 digits"),
        (handed("d", after=[1] * 50_001), "may wait for"),
        (handed("e", {"name": "{a}" * 100}, params={"a": "x" * 1000}), "too large"),
        (handed("f", sandbox={"project": "../.."}), "not a file in the job's folder"),
        ({**handed("g"), "unseen": True}, "unknown field"),
    ]:
        assert complaint in site.post(ben, "/jobs", job).json()["error"]

    (outside := folder / "outside").mkdir()
    outside.chmod(0o777)
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(outside)
    for key, name, runs_in in ("h", "link/file", "."), ("i", f"{outside}/file", "."), ("j", "file", "link"):
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as members:
            members.addfile(link)
            members.addfile(tarfile.TarInfo(name))
        site.http.put(
            f"/uploads/{key}/{PACKED_PROJECT}", content=archive.getvalue(), headers=sites.bearing(ben)
        )
        sandbox = {"inputs": [[PACKED_PROJECT, PACKED_PROJECT]], "project": runs_in}
        job = site.post(ben, "/jobs", {**handed(key, sandbox=sandbox), "upload": key}).json()["id"]
        assert "leads out of the job's folder" in site.root.finish(job)["reason"]
    assert not list(outside.iterdir())


def test_an_upload_that_claims_to_be_huge_is_not_unpacked(site):
    ann = site.issuer.token("ann")
    for key, kind, why in ("file", tarfile.REGTYPE, "over 3 GiB"), ("header", tarfile.XHDTYPE, "too long"):
        member = tarfile.TarInfo("large")
        member.type, member.size = kind, 4 << 30
        archive = gzip.compress(member.tobuf(tarfile.USTAR_FORMAT) + bytes(1 << 20))
        site.http.put(f"/uploads/{key}/{PACKED_PROJECT}", content=archive, headers=sites.bearing(ann))
        sandbox = {"inputs": [[PACKED_PROJECT, PACKED_PROJECT]], "project": "."}
        batch = batch_for(state_folder(site, ann), key, sandbox=sandbox)
        job = site.post(ann, "/jobs", {**batch, "upload": key}).json()["id"]
        assert why in site.root.finish(job)["reason"]
