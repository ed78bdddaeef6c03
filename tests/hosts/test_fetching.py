"""How what jobs wrote on a host comes back."""

import hashlib
import os
import random
import subprocess
from pathlib import Path

import pytest

from gpuce.agent import written
from gpuce.connections.travel import parcels
from gpuce.model.errors import GpuceError, NotFound, Unreachable
from gpuce.workspace import landing
from tests.support.travel import Frozen, NearHost, at_once, files_in, write

FILES = {"train.py": "print(1)", "results.csv": "old"}


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project", FILES)
    return tmp_path / "project"


@pytest.fixture
def host(tmp_path):
    return NearHost(tmp_path / "box")


@pytest.fixture
def frozen(project):
    return Frozen(project)


@pytest.fixture
def copy(frozen, host):
    return frozen.send(host)


def offer(host, *paths, **fields):
    """The host lists these, whatever its copy has."""
    file = {"mode": 0o644, "size": 1, "content": hashlib.sha256(b"x").hexdigest(), "written": 0, **fields}
    page = {"files": [{"path": path, **file} for path in paths], "left": [], "unreadable": [], "next": None}
    host.list_written = lambda _: page
    host.read_written = lambda asked: {"data": b"x" * len(asked["pieces"])}


def test_new_and_changed_files_come_once(project, host, frozen, copy):
    new = {"results.csv": "new", "out/a/b": "b", "out/none": "", os.fsdecode(b"\xff"): "odd"}
    write(copy, new | {"__pycache__/x.pyc": ""})
    (copy / "out/a/b").chmod(0o6777)
    (copy / "train.py").unlink()
    assert frozen.fetch(host) == ([str(project / name) for name in sorted(new)], [], None)
    assert files_in(project) == FILES | new and (project / "out/a/b").stat().st_mode & 0o7777 == 0o755
    (project / "out/none").unlink()
    write(copy, {"out/a/b": "later"})
    host.calls.clear()
    assert frozen.fetch(host).paths == [str(project / "out/a/b")]
    assert host.calls == [("list_written", 0), ("read_written", 5)]
    assert (project / "out/a/b").read_text() == "later"


def test_an_edit_is_never_replaced(project, host, frozen, copy):
    write(copy, {"results.csv": "job", "log": "1", "both": "job"})
    write(project, {"results.csv": "own", "both": "own"})
    assert "kept as both.gpuce-7, results.csv.gpuce-7, so as not to replace" in frozen.fetch(host).warnings[0]
    write(project, {"log": "edited"})
    write(copy, {"results.csv": "job 2", "log": "2"})
    frozen.fetch(host)
    own = {"results.csv": "own", "both": "own", "log": "edited"}
    jobs = {"results.csv.gpuce-7": "job 2", "both.gpuce-7": "job", "log.gpuce-7": "2"}
    assert files_in(project) == FILES | own | jobs


def test_an_edit_while_the_file_is_on_its_way_stays(project, host, frozen, copy):
    write(copy, {"results.csv": "job"})
    read = host.read_written
    host.read_written = lambda asked: (write(project, {"results.csv": "own"}), read(asked))[1]
    frozen.fetch(host)
    assert files_in(project) == FILES | {"results.csv": "own", "results.csv.gpuce-7": "job"}


def test_one_hosts_results_are_not_replaced_by_anothers(project, host, frozen, copy, tmp_path):
    second = frozen.send(other := NearHost(tmp_path / "other"))
    write(copy, {"results.csv": "a", "same": "1"})
    write(second, {"results.csv": "b", "same": "1"})
    frozen.fetch(host)
    assert frozen.fetch(other).warnings
    write(second, {"same": "2"})
    frozen.fetch(other)
    expected = {"results.csv": "a", "results.csv.gpuce-7": "b", "same": "1", "same.gpuce-7": "2"}
    assert files_in(project) == FILES | expected


def test_a_secret_that_stayed_at_home_is_not_replaced(project, host):
    write(project, {".env": "A=1"})
    write((frozen := Frozen(project)).send(host), {".env": "job"})
    frozen.fetch(host)
    assert files_in(project) == FILES | {".env": "A=1", ".env.gpuce-7": "job"}


def test_another_folder_gets_all_that_it_lacks(project, host, frozen, copy, tmp_path):
    write(copy, {"out/a": "1"})
    frozen.fetch(host)
    for _ in range(2):
        assert frozen.fetch(host, tmp_path / "new/d").paths == [str(tmp_path / "new/d/out/a")]
        assert frozen.fetch(host, tmp_path / "new/d").paths == []
        (tmp_path / "new/d/out/a").unlink()


def test_a_cut_leaves_only_whole_files_and_the_rest_come_next_time(project, host, frozen, copy, monkeypatch):
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 1000)
    monkeypatch.setattr(written, "FILES_IN_A_PAGE", 2)
    write(copy, {name: random.randbytes(2500) for name in "abcde"})
    host.cut_after = len(host.calls) + 5
    with pytest.raises(Unreachable):
        frozen.fetch(host)
    assert files_in(project).keys() == {*FILES, "a"}
    host.cut_after = None
    assert frozen.fetch(host).paths == [str(project / name) for name in "bcde"]
    assert files_in(project) == files_in(copy) and max(size for _, size in host.calls) == 1000


@pytest.fixture
def cut_short(host, frozen, copy, monkeypatch):
    """Of the 10,000 bytes of `out/model`, 7,000 have come."""
    monkeypatch.setattr(parcels, "PARCEL_BYTES", 1000)
    monkeypatch.setattr(landing, "WORTH_WAITING_FOR", 5000)
    write(copy, {"out/model": random.randbytes(10_000)})
    host.cut_after = len(host.calls) + 8
    with pytest.raises(Unreachable):
        frozen.fetch(host)
    host.cut_after, host.calls = None, []


def test_a_large_file_goes_on_where_it_was_cut(project, host, frozen, copy, cut_short):
    assert not (project / "out/model").exists()
    write(copy, {"out/early": "1"})
    frozen.fetch(host)
    assert sum(size for _, size in host.calls) == 3001 and files_in(project) == files_in(copy)
    assert (project / "out/model").read_bytes() == (copy / "out/model").read_bytes()


def test_the_part_of_a_file_that_the_host_no_longer_has_is_removed(project, host, frozen, copy, cut_short):
    assert len(os.listdir(project / "out")) == 1
    (copy / "out/model").unlink()
    frozen.fetch(host)
    assert os.listdir(project / "out") == []


def test_a_part_that_was_spoilt_here_never_lands(project, host, frozen, copy, cut_short):
    next((project / "out").iterdir()).write_bytes(bytes(7000))
    assert frozen.fetch(host).paths == []
    frozen.fetch(host)
    assert files_in(project) == files_in(copy)


def test_a_file_that_is_being_rewritten_is_a_problem_if_there_is_no_next_time(host, frozen, copy):
    write(copy, {"model": "first"})
    read = host.read_written
    host.read_written = lambda asked: (write(copy, {"model": "2nd"}), read(asked))[1]
    assert "still writing" in frozen.fetch(host, is_last=True).problem


def test_a_file_that_is_rewritten_on_the_way_waits_and_one_that_grows_comes(project, host, frozen, copy):
    write(copy, {"model": "first", "log": "one"})
    read = host.read_written
    host.read_written = lambda asked: (write(copy, {"model": "2nd", "log": "one two"}), read(asked))[1]
    assert frozen.fetch(host).warnings == ["model changed on the way, and will come back next time"]
    assert files_in(project) == FILES | {"log": "one"}
    frozen.fetch(host)
    assert files_in(project) == files_in(copy)


def test_several_fetches_at_once_bring_each_file_once(project, host, frozen, copy):
    write(copy, {f"out/{number}": str(number) for number in range(30)})
    assert sorted(len(one.paths) for one in at_once(*[lambda: frozen.fetch(host)] * 3)) == [0, 0, 30]
    assert files_in(project) == files_in(copy)


def test_links_repositories_and_environments_stay_there(project, host, frozen, copy):
    write(copy, {"dep/.git/config": "", ".venv/pyvenv.cfg": "", "../beside": ""})
    (copy / "latest").symlink_to("train.py")
    paths, (warning,), problem = frozen.fetch(host)
    assert (paths, problem) == ([], None) and "not brought back" in warning and "1 more" in warning
    assert sorted(os.listdir(project)) == sorted(FILES)


def test_what_cannot_travel_outlasts_the_copy(host, frozen, copy):
    stays = {"dep/.git/config": "1", "../results/model": "2", "a/.GIT": "3"}
    write(copy, stays | {"dep/file": "", "a/model": "", ".venv/pyvenv.cfg": ""})
    (copy / "a/best").symlink_to("model")
    kept = Path(host.copies.discard(frozen.tag))
    assert files_in(kept) == {os.path.normpath(f"copy/project/{path}"): text for path, text in stays.items()}
    assert os.readlink(kept / "copy/project/a/best") == "model"
    os.utime(kept, (0, 0))
    host.copies.clear_up()
    assert host.copies.discard(frozen.tag) is None and list((host.work / "copies").iterdir()) == [kept]


def test_a_copy_that_cannot_be_seen_or_has_lost_its_notes_is_not_taken_for_gone(host, frozen):
    host.setup["workdir"] = "scratch"
    copy = frozen.send(host)
    (host.home / "scratch").rename(host.home / "unmounted")
    with pytest.raises(GpuceError, match="may not be mounted") as unseen:
        frozen.fetch(host)
    (host.home / "unmounted").rename(host.home / "scratch")
    (copy / "../../notes/copy.json").unlink()
    with pytest.raises(GpuceError, match="lost its notes") as spoilt:
        frozen.fetch(host)
    assert NotFound not in (unseen.type, spoilt.type)


def test_nothing_lands_through_a_link(project, host, frozen, copy, tmp_path):
    write(tmp_path / "outside", {"file": "old"})
    (project / "out").symlink_to(tmp_path / "outside")
    (project / "dangling").symlink_to(tmp_path / "outside/new")
    (project / "results.csv").unlink()
    (project / "results.csv").symlink_to(tmp_path / "outside/file")
    write(copy, {"out/file": "1", "dangling": "2", "results.csv": "3"})
    names = "dangling.gpuce-7", "out.gpuce-7/file", "results.csv.gpuce-7"
    assert frozen.fetch(host).paths == [str(project / name) for name in names]
    assert files_in(tmp_path / "outside") == {"file": "old"}


def test_no_name_leads_out_of_the_project_or_under_git(project, host, frozen, tmp_path):
    outside = ["../up", "a/../../up", f"{tmp_path}/up", "", ".", "a//b", "a\0b", "\ud800", "a/" * 70 + "b"]
    gits = [
        ".git",
        ".GIT",
        ".g\u200cit",
        "\ufeff.git",
        ".git.",
        ".git ",
        "GIT~1",
        ".git::$INDEX_ALLOCATION",
        "a\\.git",
    ]
    offer(host, *outside, *gits, *(f"sub/{one}/config" for one in gits), ".gpuce-draft-1", "\x1b[2J/../x")
    paths, (warning,), _ = frozen.fetch(host)
    assert paths == [] and sorted(os.listdir(project)) == sorted(FILES) and not (tmp_path / "up").exists()
    assert warning.startswith("not brought back: ../up")


def test_what_programs_act_on_is_kept_under_another_name(project, host, frozen):
    write(project, {"venv/pyvenv.cfg": "", ".bare/HEAD": "", "state/hosts/x": ""})
    host.environ |= {
        "GPUCE_HOME": f"{project}/state",
        "GPUCE_CONFIG": f"{project}/c.toml",
        "PATH": f"{project}/bin",
    }
    places = {
        "venv/lib/a.pth": "venv.gpuce-7/lib/a.pth",
        ".bare/hooks/post-checkout": ".bare.gpuce-7/hooks/post-checkout",
        "repo/HEAD": "repo/HEAD.gpuce-7",
        "State/ids/1": "State.gpuce-7/ids/1",
        "c.toml": "c.toml.gpuce-7",
        "bin/ssh": "bin.gpuce-7/ssh",
        ".GitAttributes": ".GitAttributes.gpuce-7",
        ".vscode/tasks.json": ".vscode.gpuce-7/tasks.json",
        "sitecustomize.py": "sitecustomize.py.gpuce-7",
        "head/model.pth": "head/model.pth",
    }
    offer(host, *places)
    assert frozen.fetch(host).paths == [str(project / place) for place in places.values()]


def test_what_gits_settings_name_is_not_replaced(project, host):
    write(project, {"tools/strip.py": "own", "shared.cfg": ""})
    settings = {
        "filter.nb.clean": "python3 'tools/strip.py'",
        "include.path": "../shared.cfg",
        "core.hooksPath": "hooks",
    }
    for words in ["init", "-q"], *(["config", *pair] for pair in settings.items()):
        subprocess.run(["git", "-C", project, *words], check=True)
    frozen = Frozen(project)
    write(
        frozen.send(host),
        dict.fromkeys(["hooks/pre-commit", "shared.cfg", "tools/other", "tools/strip.py"], "job"),
    )
    places = "hooks.gpuce-7/pre-commit", "shared.cfg.gpuce-7", "tools/other", "tools/strip.py.gpuce-7"
    assert frozen.fetch(host).paths == [str(project / place) for place in places]


def test_listing_a_project_does_not_run_gits_monitor(project, tmp_path):
    write(project, {"monitor": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    (project / "monitor").chmod(0o755)
    for words in ["init", "-q"], ["add", "."], ["config", "core.fsmonitor", "./monitor"]:
        subprocess.run(["git", "-C", project, *words], check=True)
    assert "monitor" in Frozen(project).manifest and not (tmp_path / "ran").exists()


def test_a_file_that_cannot_fit_is_a_problem_and_is_not_asked_for(project, host, frozen):
    offer(host, "hu\x1bge", size=1 << 70)
    assert "cannot bring hu?ge to" in frozen.fetch(host).problem
    assert host.calls == [("list_written", 0)] and files_in(project) == FILES


def test_a_listing_with_no_end_is_given_up(host, frozen):
    host.list_written = lambda _: {"files": [], "left": [], "unreadable": [], "next": "a"}
    with pytest.raises(GpuceError, match="over 1,000,000 files"):
        frozen.fetch(host)


def test_a_project_that_has_gone_is_a_problem(project, host, frozen, copy, tmp_path):
    write(copy, {"out/a": "1"})
    project.rename(tmp_path / "moved")
    assert "No such file" in frozen.fetch(host).problem and not project.exists()
