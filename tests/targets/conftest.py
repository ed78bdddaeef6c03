import os
import sys

import pytest

FIRST_DRAFT = """
from gpuce.targets.batch import Card
from gpuce.targets.batch import Handover
from gpuce.targets.batch import Node
from gpuce.targets.batch import Scheduler
from gpuce.targets.batch import Status

CANCELLED = set()

class Draft(Scheduler):
    def inventory(self, shell): return [Node(name="n1", cards=[Card()])]
    def render(self, batch): return Handover(batch.script([]), ["echo", "1"])
    def parse_ids(self, reply, size): return reply.split()
    def find(self, shell, name, size): return None
    def status(self, shell, ids): return {{job: {status} for job in ids if job not in CANCELLED}}
    def control(self, shell, verb, ids): CANCELLED.update(ids)
"""


@pytest.fixture
def draft(make_driver, folder):
    """Installs the target `draft`, which runs nothing. Its arguments are source: a status, and more methods."""

    def install(status='Status("waiting")', more=""):
        package = folder / "site/draft-1.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Name: draft\nVersion: 1\n")
        (package / "entry_points.txt").write_text("[gpuce.schedulers]\ndraft = draft:Draft\n")
        (folder / "site/draft.py").write_text(FIRST_DRAFT.format(status=status) + more)
        path = os.pathsep.join([str(folder / "site"), *sys.path])
        gpuce = make_driver({"PYTHONPATH": path})
        gpuce.configure('[targets.draft]\npoll_interval = "0.2s"\npatience = "1s"\n')
        return gpuce

    return install
