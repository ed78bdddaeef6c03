"""The commit is read from git's files, and must be the one that git names."""

import os

import pytest

from gpuce.workspace.checkout import commit_around, work_tree
from tests.support.projects import committed, git, write


@pytest.fixture
def project(tmp_path):
    return committed(tmp_path / "project", {"src/a.py": "a"})


def agrees(folder):
    return commit_around(str(folder)) == git(folder, "rev-parse", "HEAD")


def test_a_branch_is_found_loose_or_packed_and_the_loose_one_is_newer(project):
    assert agrees(project / "src") and work_tree(str(project / "src")) == str(project)
    git(project, "branch", "a/main")
    git(project, "commit", "--allow-empty", "-qm", "Second")
    git(project, "pack-refs", "--all")
    assert not (project / ".git/refs/heads/main").exists() and agrees(project)
    git(project, "commit", "--allow-empty", "-qm", "Third")
    assert agrees(project)
    git(project, "checkout", "-q", "--detach", "HEAD~2")
    assert agrees(project)


def test_a_linked_work_tree_and_a_submodule_have_their_own(project, tmp_path):
    git(project, "worktree", "add", "-q", "-b", "other", tmp_path / "linked")
    git(tmp_path / "linked", "commit", "--allow-empty", "-qm", "Apart")
    git(project, "submodule", "add", "-q", committed(tmp_path / "library", {"b.py": "b"}), "library")
    git(project, "pack-refs", "--all")
    folders = project, tmp_path / "linked", project / "library"
    assert all(map(agrees, folders)) and len({commit_around(str(one)) for one in folders}) == 3


def test_long_hashes_are_read(tmp_path):
    git(tmp_path, "init", "-q", "--object-format=sha256")
    git(tmp_path, "commit", "--allow-empty", "-qm", "Begin")
    assert agrees(tmp_path)


def test_there_is_none_outside_git_or_before_the_first_commit(tmp_path):
    assert commit_around(str(tmp_path)) is None and commit_around(str(tmp_path / "absent")) is None
    git(tmp_path, "init", "-q")
    assert commit_around(str(tmp_path)) is None and work_tree(str(tmp_path)) == str(tmp_path)


# The first is what a repository with a reftable has there.
@pytest.mark.parametrize(
    "head", ["ref: refs/heads/.invalid\n", "ref: HEAD\n", "", "ref: a\0b", "\x1b[2J", None]
)
def test_a_head_that_leads_nowhere_gives_none(project, head):
    (project / ".git/HEAD").unlink()
    os.mkfifo(project / ".git/HEAD") if head is None else write(project, {".git/HEAD": head})
    assert commit_around(str(project)) is None
