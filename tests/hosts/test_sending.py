"""How a project becomes a private copy on a host."""

import errno
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

from gpuce.connections.travel import contents, parcels
from gpuce.model.errors import GpuceError, NotFound, Refused, Unreachable
from gpuce.workspace.secrets import looks_secret
from tests.support.travel import Frozen, NearHost, at_once, files_in, write

FILES = {"train.py": "print(1)", "src/model.py": "class Model: ...", "src/empty.py": ""}


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project", FILES)
    return tmp_path / "project"


@pytest.fixture
def host(tmp_path):
    return NearHost(tmp_path / "box")


def ignore(project, *patterns):
    subprocess.run(["git", "init", "-q", project], check=True)
    write(project, {".git/info/exclude": "\n".join(patterns)})


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def test_the_copy_has_the_files_with_their_modes_times_and_odd_names(project, host):
    write(project, {os.fsdecode(b"caf\xe9\n"): "odd", "run.sh": "true", "holes": bytes(3 << 20)})
    (project / "run.sh").chmod(0o755)
    os.utime(project / "train.py", (5, 5))
    (project / "empty/inner").mkdir(parents=True)
    copy = Frozen(project).send(host)
    assert files_in(copy) == files_in(project) and copy.name == "project"
    assert os.access(copy / "run.sh", os.X_OK) and not os.access(copy / "train.py", os.X_OK)
    assert (copy / "train.py").stat().st_mtime == 5 and (copy / "empty/inner").is_dir()
    assert copy.parent.parent.stat().st_mode & 0o077 == 0


def test_an_unchanged_project_takes_one_call_and_an_edit_sends_little(project, host):
    write(project, {f"many/{number}.py": f"{number}" * 200 for number in range(600)})
    Frozen(project).send(host)
    whole, host.calls = sum(size for _, size in host.calls), []
    Frozen(project).send(host)
    assert host.calls == [("make_copy", 0)]
    write(project, {"train.py": "print(2)"})
    assert (Frozen(project).send(host) / "train.py").read_text() == "print(2)"
    assert len(host.calls) == 4 and sum(size for _, size in host.calls) < whole / 15


def test_what_a_job_writes_reaches_no_other_copy_and_survives_a_repeat(project, host):
    first = Frozen(project)
    with open(first.send(host) / "train.py", "a") as file:
        file.write("!")
    assert files_in(Frozen(project).send(host)) == FILES
    assert (first.send(host) / "train.py").read_text() == "print(1)!"


def test_a_cut_leaves_no_copy_and_the_next_try_goes_on_where_it_stopped(project, host, monkeypatch):
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 1000)
    write(project, {"weights": (weights := random.randbytes(10_000))})
    frozen, host.cut_after = Frozen(project), 8
    with pytest.raises(Unreachable):
        frozen.send(host)
    with pytest.raises(NotFound):
        host.copies.find(frozen.tag)
    host.cut_after, host.calls = None, []
    assert (frozen.send(host) / "weights").read_bytes() == weights
    assert sum(size for _, size in host.calls) < 5000


def test_several_agents_at_once_make_one_copy(project, host, monkeypatch):
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 5000)
    write(project, {"weights": random.randbytes(100_000)})
    frozen = Frozen(project)
    (copy,) = set(at_once(*[lambda: frozen.send(NearHost(host.home))] * 4))
    assert files_in(copy) == files_in(project) and os.listdir(host.work / "copies") == [frozen.tag]


def test_spoilt_contents_on_the_host_are_sent_again(project, host):
    Frozen(project).send(host)
    for path in (host.work / "contents").iterdir():
        assert path.stat().st_mode & 0o222 == 0
        path.unlink()
        path.write_text("spoilt")
    assert files_in(Frozen(project).send(host)) == FILES


def test_a_frozen_file_that_a_local_job_changed_comes_from_the_project_or_is_refused(project, host, tmp_path):
    frozen = Frozen(project)
    write(frozen.workspace.copy, {"train.py": "print(3)"})
    assert files_in(frozen.send(host)) == FILES
    write(project, {"train.py": "print(4)"})
    with pytest.raises(Refused, match=r"train\.py has changed since"):
        frozen.send(NearHost(tmp_path / "other"))


def test_secrets_stay_at_home_unless_they_are_named(project, host):
    write(
        project,
        {".env": "A=1", "conf/tls.key": "k", "conf/a.pem": "p", "kaggle.json": "j", ".env.example": ""},
    )
    frozen = Frozen(project)
    copy = frozen.send(host, named=["kaggle.json", "conf"], send=["*.pem"])
    assert files_in(copy).keys() - FILES.keys() == {"conf/a.pem", "kaggle.json", ".env.example"}
    assert "secret: .env, conf/tls.key;" in frozen.warnings[0]
    assert not any(b"A=1" in path.read_bytes() for path in (host.work / "contents").iterdir())


def test_ordinary_files_do_not_look_secret():
    assert not any(
        map(looks_secret, ["secrets.py", "tokenizer.json", "id_rsa.pub", "envs/env.py", "keys.txt"])
    )
    assert all(
        map(looks_secret, ["a/.ENV", ".env.local", ".aws/config", "gcp-credentials.json", ".hf_token"])
    )


def test_ignored_folders_come_empty_and_send_brings_ignored_files(project, host):
    ignore(project, "out", "data", ".env", ".venv", "extra")
    write(project, {"out/old": "1", "data/a": "2", ".env": "A=1", ".venv/pyvenv.cfg": "", "extra/b/c": "3"})
    frozen = Frozen(project)
    copy = frozen.send(host, named=["data", "train.py"], send=[".env", "extra", "../*", ".git/*"])
    assert files_in(copy) == FILES | {".env": "A=1", "extra/b/c": "3"}
    assert {path.name for path in copy.iterdir() if path.is_dir()} == {"src", "out", "data", "extra"}
    assert len(frozen.warnings) == 1 and "the command names data, which git ignores" in frozen.warnings[0]


def test_send_follows_a_link_out_of_the_project_only_by_its_very_name(project, host, tmp_path):
    ignore(project, "away", ".env")
    write(tmp_path, {"private/a.yaml": "private", "variables": "A=1"})
    (project / "away").symlink_to(tmp_path / "private")
    (project / ".env").symlink_to(tmp_path / "variables")
    assert files_in(Frozen(project).send(host, send=["*/*.yaml", ".env"])) == FILES | {".env": "A=1"}


def test_links_lead_into_the_copy_and_what_is_outside_does_not_travel(project, host, tmp_path):
    write(tmp_path, {"outside": "private"})
    (project / "near").symlink_to("src/model.py")
    (project / "src/full").symlink_to(project / "train.py")
    (project / "away").symlink_to("../outside")
    frozen = Frozen(project)
    copy = frozen.send(host)
    texts = [os.readlink(copy / name) for name in ("near", "src/full", "away")]
    assert texts == ["src/model.py", "../train.py", "../outside"]
    assert "is not sent: away;" in frozen.warnings[0]


def test_the_hosts_folders_take_the_place_of_the_projects(project, host):
    write(project, {"data/small": "laptop"})
    write(host.home, {"sets/big": "host"})
    host.setup["folders"] = {"data/": "~/sets", "deep/er": "$HOME/sets"}
    frozen = Frozen(project)
    copy = frozen.send(host, named=["data/small"])
    assert os.listdir(copy / "data") == os.listdir(copy / "deep/er") == ["big"] and not frozen.warnings
    assert frozen.fetch(host) == ([], [], None)
    host.copies.discard(frozen.tag)
    assert os.listdir(host.work / "copies") == [] and files_in(host.home / "sets") == {"big": "host"}


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        ({"data": "gone"}, "the host has no .*/gone"),
        ({"../up": "/"}, "not a path within"),
        ({"a": "$NO"}, "not set NO"),
    ],
)
def test_a_wrong_folder_is_refused(project, host, folders, words):
    host.setup["folders"] = folders
    with pytest.raises(Refused, match=words):
        Frozen(project).send(host)


def test_a_copy_is_still_found_after_workdir_has_changed(project, host):
    host.setup["workdir"] = "scratch"
    frozen = Frozen(project)
    assert (copy := frozen.send(host)).is_relative_to(host.home / "scratch")
    host.setup["workdir"] = None
    assert frozen.send(host) == copy
    host.copies.discard(frozen.tag)
    assert os.listdir(host.home / "scratch/copies") == os.listdir(host.work / "copies") == []


def test_a_full_disk_is_named_and_leaves_no_half_copy(project, host, monkeypatch):
    def full(source, most, destination):
        if destination is not None:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return real(source, most, None)

    real = contents.copy_bytes
    monkeypatch.setattr(contents, "copy_bytes", full)
    with pytest.raises(GpuceError, match=r"Disk quota exceeded; `gpuce purge`.*workdir"):
        Frozen(project).send(host)
    assert os.listdir(host.work / "copies") == []


def test_unused_contents_and_unclaimed_copies_are_cleared_away(project, host):
    unclaimed = Frozen(project).send(host).parent.parent
    write(project, {"train.py": "print(2)"})
    write(host.work, {"contents/thesis": "not gpuce's"})
    for path in (host.work / "contents").iterdir():
        age(path, 20)
    claimed = Frozen(project).send(host).parent.parent
    write(claimed, {"notes/requests/one": "{}"})
    write(draft := host.work / "copies/.gpuce-draft-1", {"copy/a": ""})
    for folder in unclaimed, claimed, draft:
        age(folder, 20)
    host.copies.clear_up()
    kept = [path.read_text() for path in (host.work / "contents").iterdir()]
    assert "print(1)" not in kept and {"print(2)", "not gpuce's", FILES["src/model.py"]} < set(kept)
    assert list(Path(host.work / "copies").iterdir()) == [claimed]


def test_a_host_gets_no_file_by_asking_for_it(project, host, monkeypatch):
    write(project, {".env": "A=1"})
    frozen = Frozen(project)
    monkeypatch.setattr(host, "make_copy", lambda _: {"missing": {frozen.manifest[".env"].content: 0}})
    with pytest.raises(GpuceError, match="not part of the project"):
        frozen.send(host)
