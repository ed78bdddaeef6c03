"""Bringing files back loses neither the job's work nor the user's."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import time

import pytest

from gpuce.workspace import returning
from gpuce.workspace.manifest import read_note, write_note
from tests.support.projects import contents, write

FILES = {"train.py": "code", "notes/log": "log"}


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", FILES)


def save(path, text):
    """As checkpoints are saved: by a rename, which replaces a link."""
    path.with_name("saving").write_text(text)
    path.with_name("saving").rename(path)


def gained(project, files):
    """Files from before the job's start, by a clock whose ticks are milliseconds."""
    write(project, files)
    time.sleep(0.03)


def fail(number):
    def action(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return action


def test_new_and_changed_files_come_back_and_deletions_do_not(project, frozen):
    one = frozen(project)
    copy = write(
        one.start(), {"notes/log": "more", "out/deep/model": "m", "__pycache__/a.pyc": "", "../x": "x"}
    )
    (copy / "train.py").unlink()
    (copy / "empty").mkdir()
    (copy / "out/deep/model").chmod(0o750)
    (copy / "latest").symlink_to(copy / "out/deep")
    os.mkfifo(copy / "pipe")
    assert one.end()[1:] == ([], None)
    assert contents(project) == {"train.py": "code", "notes/log": "more", "out/deep/model": "m"}
    assert (project / "out/deep/model").stat().st_mode & 0o777 == 0o750
    assert (project / "latest").readlink() == project / "out/deep"
    assert (project / "empty").is_dir() and (project / "../x").read_text() == "x"


def test_a_change_that_keeps_the_size_and_the_time_is_seen_on_either_side(project, frozen):
    os.utime(project / "train.py", (5, 5))
    one = frozen(project)
    time.sleep(0.03)
    for folder, text in (one.start(), "jobs"), (project, "mine"):
        write(folder, {"train.py": text})
        os.utime(folder / "train.py", (5, 5))
    one.end()
    assert contents(project) == {**FILES, "train.py": "mine", "train.py.gpuce-7": "jobs"}


def test_an_edit_is_never_overwritten_and_neither_is_an_edit_of_what_was_kept_beside_it(project, frozen):
    one = frozen(project)
    write(one.start(), {"notes/log": "job 1", "new": "job", "same": "same"})
    write(project, {"notes/log": "mine", "new": "mine", "same": "same"})
    (warning,) = one.end().warnings
    assert "kept as new.gpuce-7, notes/log.gpuce-7" in warning
    write(one.start(), {"notes/log": "job 2", "new": "job 2"})
    write(project, {"new.gpuce-7": "merged"})
    one.end()
    assert contents(project) == {
        "train.py": "code",
        "same": "same",
        "notes/log": "mine",
        "notes/log.gpuce-7": "job 2",
        "new": "mine",
        "new.gpuce-7": "merged",
        "new.gpuce-7.2": "job 2",
    }


def test_an_edit_during_the_copy_is_kept(project, frozen, monkeypatch):
    one, copy_content = frozen(project), returning.copy_content
    write(one.start(), {"train.py": "job"})
    edits = ["edited just now"]
    monkeypatch.setattr(
        returning,
        "copy_content",
        lambda *given: (edits and write(project, {"train.py": edits.pop()}), copy_content(*given))[1],
    )
    one.end()
    assert contents(project) == {**FILES, "train.py": "edited just now", "train.py.gpuce-7": "job"}


def test_a_file_and_a_folder_of_one_name_and_the_longest_name_are_kept_too(project, frozen):
    one, long = frozen(project), "n" * 255
    write(one.start(), {"a/inner": "job", "b": "job", long: "job"})
    write(project, {"a": "mine", "b/inner": "mine", long: "mine"})
    assert one.end().problem is None
    mine = {**FILES, "a": "mine", "b/inner": "mine", long: "mine"}
    kept = dict.fromkeys(["a.gpuce-7/inner", "b.gpuce-7", long[:247] + ".gpuce-7"], "job")
    assert contents(project) == mine | kept


def test_a_later_attempt_replaces_the_earlier_ones_checkpoint(project, frozen):
    one = frozen(project)
    for step in "123":
        save(one.start() / "checkpoint", step)
        write(one.copy, {"notes/log": step})
        assert not one.end().warnings
        assert contents(project) == {**FILES, "checkpoint": step, "notes/log": step}


def test_what_the_user_has_deleted_or_edited_since_does_not_come_back_again(project, frozen):
    one = frozen(project)
    write(one.start(), {"out/a": "a", "b": "b"})
    one.end()
    shutil.rmtree(project / "out")
    write(project, {"b": "mine"})
    assert one.end() == ([], [], None) and contents(project) == {**FILES, "b": "mine"}


def test_a_job_may_replace_a_linked_file_or_folder_unless_that_was_edited(project, frozen):
    one = frozen(project)
    gained(project, {"model": "old", "edited": "old", "out/a": "old", "out/b": "old"})
    copy = one.start()
    write(project, {"edited": "mine", "out/b": "mine"})
    (copy / "out").unlink()
    write(copy, {"out/a": "new", "out/b": "new"})
    save(copy / "model", "new")
    save(copy / "edited", "new")
    one.end()
    kept = {"edited": "mine", "edited.gpuce-7": "new", "out/b": "mine", "out/b.gpuce-7": "new"}
    assert contents(project) == {**FILES, "model": "new", "out/a": "new", **kept}


def test_what_a_job_sets_aside_by_renaming_a_link_survives(project, frozen):
    one = frozen(project)
    gained(project, {"model": "old", "out/a": "old"})
    copy = one.start()
    (copy / "model").rename(copy / "previous")
    (copy / "out").rename(copy / "backup")
    write(copy, {"model": "new", "out/a": "new"})
    one.end()
    assert contents(project) == {
        **FILES,
        "model": "new",
        "previous": "old",
        "out/a": "old",
        "out/a.gpuce-7": "new",
    }


def test_a_renamed_link_whose_content_cannot_be_kept_protects_that_content(project, frozen, monkeypatch):
    one, copy = frozen(project), returning._copy
    gained(project, {"model": "old"})
    (one.start() / "model").rename(one.copy / "previous")
    write(one.copy, {"model": "new"})
    with monkeypatch.context() as patched:
        full = fail(errno.ENOSPC)
        patched.setattr(
            returning,
            "_copy",
            lambda source, draft, durable: (full if str(one.copy) in draft else copy)(source, draft, durable),
        )
        assert "previous" in one.end().problem
    assert one.end().problem is None
    assert contents(project) == {**FILES, "model": "old", "previous": "old", "model.gpuce-7": "new"}


def test_a_large_output_is_apart_from_the_projects_like_any_other(project, frozen):
    one, checkpoint = frozen(project), "x" * (9 << 20)
    write(one.start(), {"edited": checkpoint, "cleaned": checkpoint})
    one.end()
    write(project, {"edited": "mine"})
    (project / "cleaned").unlink()
    assert (one.start() / "cleaned").stat().st_size == len(checkpoint)
    write(one.copy, {"edited": "the next attempt's"})
    one.end()
    assert contents(project) == {**FILES, "edited": "mine", "edited.gpuce-7": "the next attempt's"}


def test_an_output_that_was_cleared_away_comes_back_if_it_is_written_again(project, frozen):
    one = frozen(project)
    write(one.start(), {"out/config": "the same each time"})
    os.utime(one.copy / "out/config", (5, 5))
    one.end()
    shutil.rmtree(project / "out")
    write(one.start(), {"out/config": "the same each time"})
    assert not one.end().warnings
    assert contents(project) == {**FILES, "out/config": "the same each time"}


def test_a_change_that_was_reverted_is_kept_beside_it_if_it_is_made_again(project, frozen):
    one = frozen(project)
    write(one.start(), {"notes/log": "job"})
    os.utime(one.copy / "notes/log", (5, 5))
    one.end()
    write(project, FILES)
    write(one.start(), {"notes/log": "job", "train.py": FILES["train.py"]})
    assert one.end().paths == ["notes/log"]
    assert contents(project) == {**FILES, "notes/log.gpuce-7": "job"}


def test_a_file_with_holes_comes_back_whole_and_takes_no_more_room(project, frozen):
    one = frozen(project)
    with open(one.start() / "array", "wb") as array:
        array.seek(10 << 20)
        array.write(b"middle")
        array.truncate(20 << 20)
    one.end()
    assert (project / "array").read_bytes() == (one.copy / "array").read_bytes()
    assert (project / "array").stat().st_blocks * 512 < 5 << 20


def test_what_a_job_has_removed_is_not_there_for_the_next(project, frozen):
    one = frozen(project)
    gained(project, {"stop": "", "out/step-900": "of another run"})
    copy = write(one.start(), {"lock": ""})
    one.end()
    for name in "stop", "out", "lock":
        (copy / name).unlink()
    write(copy, {"out/step-1": "new"})
    one.start(job=8)
    assert sorted(os.listdir(copy)) == ["notes", "out", "train.py"] and os.listdir(copy / "out") == ["step-1"]


def test_a_renamed_link_keeps_its_content_although_another_job_starts(project, frozen):
    one = frozen(project)
    gained(project, {"model": "old"})
    (one.start() / "model").rename(one.copy / "previous")
    one.start(job=8)
    write(one.copy, {"model": "new"})
    one.end()
    assert contents(project) == {**FILES, "model": "new", "previous": "old"}


def test_what_a_running_job_puts_in_a_renamed_links_place_stays(project, frozen, monkeypatch):
    one, copy_content = frozen(project), returning.copy_content
    gained(project, {"model": "old"})
    (one.start() / "model").rename(one.copy / "previous")
    saves = ["newer"]
    monkeypatch.setattr(
        returning,
        "copy_content",
        lambda *given: (saves and save(one.copy / "previous", saves.pop()), copy_content(*given))[1],
    )
    one.end(job=8)
    assert (one.copy / "previous").read_text() == "newer"


def test_an_edit_of_a_linked_file_is_seen_although_the_projects_clock_is_behind(project, frozen):
    one = frozen(project)
    gained(project, {"model": "old"})
    one.start()
    note = one.workspace.note("links.json")
    write_note(note, {path: [made + 10**12, *rest] for path, (made, *rest) in read_note(note).items()})
    write(project, {"model": "mine"})
    save(one.copy / "model", "new")
    one.end()
    assert contents(project) == {**FILES, "model": "mine", "model.gpuce-7": "new"}


def test_a_workspace_can_be_deleted_by_hand_once_no_job_runs(project, frozen):
    one = frozen(project)
    one.start(job=8)
    one.start()
    one.end()
    assert os.stat(one.workspace.folder).st_mode & 0o777 == 0o500
    one.end(job=8)
    assert os.stat(one.workspace.folder).st_mode & 0o777 == 0o700


def test_a_full_disk_leaves_the_project_whole_and_the_files_for_another_try(project, frozen, monkeypatch):
    one = frozen(project)
    write(one.start(), {"train.py": "changed", "new": "new"})
    with monkeypatch.context() as patched:
        patched.setattr(os, "write", fail(errno.ENOSPC))
        problem = one.end().problem
    assert "No space left" in problem and str(one.copy) in problem and contents(project) == FILES
    assert one.end().problem is None and contents(project) == {**FILES, "train.py": "changed", "new": "new"}


def test_a_project_that_has_gone_is_not_made_again(project, frozen):
    one = frozen(project)
    write(one.start(), {"out/a": "a"})
    project.rename(project.with_name("renamed"))
    assert "has gone" in one.end().problem and not project.exists()


def test_a_lost_note_makes_no_false_conflict(project, frozen):
    one = frozen(project)
    write(one.start(), {"train.py": "changed", "new": "new"})
    one.end()
    os.truncate(one.workspace.note("returned.json"), 5)
    assert not one.end().warnings and contents(project) == {**FILES, "train.py": "changed", "new": "new"}


@pytest.mark.parametrize("has_locks", [True, False])
def test_jobs_that_start_write_and_end_at_once_lose_nothing(project, frozen, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "lockf", fail(errno.ENOSYS))
    one = frozen(project)

    forking = multiprocessing.get_context("fork")
    outcomes = forking.Queue()

    def run(job):
        (one.start(job) / "out").mkdir(exist_ok=True)
        for _ in range(5):
            for name in "shared", f"out/{job}":
                with open(one.copy / name, "a") as file:
                    file.write(f"{job}\n")
        outcomes.put(one.end(job)[1:])

    processes = [forking.Process(target=run, args=(job,)) for job in range(24)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    ended = [outcomes.get() for _ in processes]
    assert not any(problem for _, problem in ended)
    found = contents(project)
    if has_locks:
        assert not any(warnings for warnings, _ in ended) and len(found) == len(FILES) + 25
    # Without locks, a version may be kept beside an earlier one.
    whole = {(name.partition(".gpuce-")[0], len(text.split())) for name, text in found.items()}
    assert whole >= {("shared", 120), *((f"out/{job}", 5) for job in range(24))}
