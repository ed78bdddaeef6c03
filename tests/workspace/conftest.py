import os
from itertools import count
from pathlib import Path

import pytest

from gpuce.workspace import links
from gpuce.workspace.freezing import freeze
from gpuce.workspace.layout import Workspace
from gpuce.workspace.listing import ProjectFiles
from gpuce.workspace.returning import bring_back
from tests.support.projects import GIT


class Frozen:
    """A project's workspace, in which the test plays the jobs."""

    def __init__(self, project, folder, state):
        self.files = ProjectFiles(str(project), str(state), os.environ | GIT)
        self.workspace = Workspace(str(project), str(folder))
        self.warnings = freeze(self.files, self.workspace)
        self.copy = Path(self.workspace.copy)

    def start(self, job=7, cwd="."):
        links.enter(self.workspace, job, str(self.copy / cwd))
        return self.copy

    def end(self, job=7):
        links.leave(self.workspace, job)
        return bring_back(self.workspace, job)


@pytest.fixture
def frozen(tmp_path):
    numbers = count()

    def make(project, state=tmp_path / "state"):
        return Frozen(project, state / str(next(numbers)), state)

    return make
