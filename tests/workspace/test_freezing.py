"""What a submission's copy holds."""

import os
import shutil

import pytest

from gpuce.model.errors import Refused, TooLarge
from gpuce.workspace import freezing, listing
from gpuce.workspace.listing import ProjectFiles
from tests.support.projects import committed, contents, git, write

IGNORED = {".gitignore": "data/\n*.log\n!kept.log\n__pycache__\n"}


def test_what_git_does_not_ignore_is_copied_and_the_rest_is_linked(tmp_path, frozen):
    odd = ["new\nline", " -x*", os.fsdecode(b"caf\xe9"), '"é"']
    tracked = {**IGNORED, "src/a.py": "a", "kept.log": "k", "deleted": "d", **dict.fromkeys(odd, "odd")}
    project = committed(tmp_path / "project", tracked)
    write(project, {"untracked": "u", "data/set": "1", "src/x.log": "x", "src/__pycache__/a.pyc": ""})
    (project / "deleted").unlink()
    os.mkfifo(project / "pipe")
    one = frozen(project)
    write(project, {"src/a.py": "edited", "src/gained.py": "g", "data/set": "2"})
    (project / "untracked").unlink()
    copy = one.start()
    del tracked["deleted"]
    assert contents(copy) == {**tracked, "untracked": "u"}
    for name in ".git", "data", "src/x.log", "src/gained.py", "pipe":
        assert (copy / name).readlink() == project / name
    assert not (copy / "src/__pycache__").exists()
    assert one.end() == ([], [], None) and (project / "src/a.py").read_text() == "edited"


def test_modes_and_times_are_kept_and_no_copy_shares_a_file(tmp_path, frozen):
    project = committed(tmp_path / "project", {"run.sh": "old"})
    (project / "run.sh").chmod(0o751)
    os.utime(project / "run.sh", ns=(1, 1_234_567_891))
    first, second = frozen(project), frozen(project)
    status = (first.copy / "run.sh").stat()
    assert (status.st_mode & 0o777, status.st_mtime_ns) == (0o751, 1_234_567_891)
    with open(first.copy / "run.sh", "a") as file:
        file.write("!")
    assert contents(second.copy) == contents(project) == {"run.sh": "old"}


def test_links_lead_into_the_copy_or_where_they_did(tmp_path, frozen):
    project = committed(tmp_path / "work/project", {"src/a": "old", "moved/b": "b"})
    write(tmp_path, {"far/set": "far", "work/beside/set": "beside"})
    shutil.move(project / "moved", tmp_path / "elsewhere")
    texts = {"near": "a", "absolute": project / "src/a", "out": "../../../far", "dangling": "nothing"}
    for name, text in texts.items():
        (project / "src" / name).symlink_to(text)
    (project / "moved").symlink_to(tmp_path / "elsewhere")
    one = frozen(project)
    write(project, {"src/a": "new"})
    copy = one.start()
    read = [
        (copy / name).read_text() for name in ("src/near", "src/absolute", "src/out/set", "../beside/set")
    ]
    assert read == ["old", "old", "far", "beside"]
    assert (copy / "src/dangling").is_symlink() and (copy / "moved").is_symlink()
    assert one.end().paths == []


def test_submodules_and_nested_repositories_are_copied_by_their_own_rules(tmp_path, frozen):
    project = committed(tmp_path / "project", {"a": "a"})
    git(project, "submodule", "add", "-q", committed(tmp_path / "library", {**IGNORED, "b": "b"}), "library")
    git(project, "commit", "-qm", "Add the library")
    write(project, {"library/data/set": "1"})
    assert not frozen(project).files.is_dirty()
    write(project, {"library/b": "edited"})
    assert frozen(project).files.is_dirty()
    committed(project / "nested", {"c": "c"})
    copy = frozen(project).start()
    assert contents(copy).keys() == {"a", ".gitmodules", "library/.gitignore", "library/b", "nested/c"}
    assert (copy / "library/data").is_symlink()
    assert git(copy / "library", "rev-parse", "HEAD") == git(project / "library", "rev-parse", "HEAD")


@pytest.mark.parametrize("make", [write, committed])
def test_environments_and_the_state_folder_are_not_copied(tmp_path, frozen, make):
    project = make(tmp_path / "project", {"src/a.py": "a"})
    write(project, {"env/pyvenv.cfg": "", "env/lib/x.py": "", "c/conda-meta/history": "", "state/store": ""})
    one = frozen(project, state=project / "state")
    assert contents(one.start()) == {"src/a.py": "a"} and (one.copy / "env").is_symlink()


def test_a_job_in_an_ignored_folder_still_reaches_the_frozen_files(tmp_path, frozen):
    project = committed(tmp_path / "project", {**IGNORED, "train.py": "old"})
    write(project, {"data/1/set": "1", "data/2/set": "2"})
    one = frozen(project)
    write(project, {"train.py": "new"})
    for number in "12":
        folder = one.start(cwd=f"data/{number}") / "data" / number
        assert [(folder / name).read_text() for name in ("../../train.py", "set")] == ["old", number]


def test_a_link_goes_with_its_file_and_what_a_job_deleted_stays_deleted(tmp_path, frozen):
    project = committed(tmp_path / "project", {**IGNORED, "src/a": "a"})
    write(project, {"data/set": "1"})
    one = frozen(project)
    shutil.rmtree(one.start() / "src")
    shutil.rmtree(project / "data")
    assert sorted(os.listdir(one.start())) == [".git", ".gitignore"]


@pytest.mark.parametrize("edits", [1, 100])
def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path, frozen, monkeypatch, edits):
    project, copy_content, left = write(tmp_path / "project", {"a": "x"}), freezing.copy_content, [edits]

    def while_editing(*arguments):
        version = copy_content(*arguments)
        if left[0]:
            left[0] -= 1
            write(project, {"a": contents(project)["a"] + "x"})
        return version

    monkeypatch.setattr(freezing, "copy_content", while_editing)
    one = frozen(project)
    if edits == 1:
        assert contents(one.copy) == {"a": "xx"} and not one.warnings
    else:
        assert one.warnings == ["--snapshot: a kept changing while it was copied"]
    assert one.end().paths == []


def test_each_file_is_waited_for_on_a_busy_disk(tmp_path, frozen, monkeypatch):
    synced = []
    monkeypatch.setattr(freezing, "_LITTLE_UNWRITTEN", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    one = frozen(write(tmp_path / "project", {"src/a": "a"}))
    assert {(one.copy / name).stat().st_ino for name in ("src", "src/a")} <= set(synced)


def test_too_many_files_are_refused_with_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MOST_FILES", 10)
    project = write(tmp_path, {f"images/{number}": "" for number in range(12)})
    with pytest.raises(TooLarge, match=r"more than the 10 files.* most files are in images/.*git init"):
        ProjectFiles(str(project), "/state", {})


def test_a_project_that_git_cannot_list_is_refused(tmp_path):
    project = committed(tmp_path, {"a": "a"})
    with pytest.raises(Refused, match="cannot run git"):
        ProjectFiles(str(project), "/state", {"PATH": "/nowhere"})
    write(project, {".git/index": "damaged"})
    with pytest.raises(Refused, match=r"git cannot list .*index"):
        ProjectFiles(str(project), "/state", os.environ)
